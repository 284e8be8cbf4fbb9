from itertools import pairwise

import pytest
import torch
import torchattacks

from attrdet.attacks import attack, check_attack
from attrdet.attacks.lavan import Unbounded
from attrdet.attacks.loop import ascend, misleading
from attrdet.attacks.norms import BALLS
from attrdet.errors import InputError
from attrdet.recipe import ATTACKS, Recipe, Torchattack
from attrdet.victim import to_unit
from tests.helpers import as_pixels, crops


def run(victim, settings, pixels, seeds=None):
    return attack(victim, settings, pixels, victim.predict(pixels), seeds or range(len(pixels)))


def lengths(attacked, pixels, order):
    return (attacked.pixels.double() - pixels).flatten(1).norm(order, dim=1)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("name", ["pgd-linf", "pgd-l2"])
def test_pgd_matches_torchattacks_step_for_step(resnet, name, targeted):
    settings, images = ATTACKS[name], to_unit(as_pixels(crops(2, 96)))
    classes = resnet.reference(images).argmax(1)
    kind = torchattacks.PGD if settings.norm == "linf" else torchattacks.PGDL2
    theirs = kind(resnet.reference, settings.eps[0], settings.step, steps=9)
    if targeted:
        theirs.set_mode_targeted_by_function(lambda _, labels: (labels + 100) % 1000, quiet=True)
    iterates = []
    with resnet.reference.register_forward_pre_hook(lambda _, x: iterates.append(x[0].detach())):
        torch.manual_seed(0)
        iterates.append(theirs(images, classes))
    assert len(iterates) == 10

    ball = BALLS[settings.norm](images, torch.full((2, 1, 1, 1), settings.eps[0]))
    objective = misleading(classes, torch.tensor([targeted] * 2), 1000)
    # From each of their iterates: rounding flips a few signs, and whole runs then drift apart.
    for before, after in pairwise(iterates):
        ours = ascend(resnet.network, before, objective, ball, settings.step, 1)
        assert ((ours - after).abs() < 1e-4).float().mean() > 0.995
    x = iterates[0]
    for expected in iterates[1:]:  # With the same arithmetic, the whole run is the same.
        x = ascend(resnet.reference, x, objective, ball, settings.step, 1)
        if settings.norm == "linf":
            torch.testing.assert_close(x, expected)


@pytest.mark.parametrize(
    ("name", "eps", "order"),
    [("pgd-linf", 8 / 255, torch.inf), ("pgd-linf", 2.6 / 255, torch.inf), ("pgd-l2", 0.15, 2)],
)
def test_the_8_bit_image_uses_its_budget_and_no_more(tiny, pixels, name, eps, order):
    attacked = run(tiny, ATTACKS[name].model_copy(update={"eps": (eps,)}), pixels)
    assert attacked.pixels.dtype == torch.uint8
    assert (lengths(attacked, pixels, order) <= 255 * eps + 1e-9).all()
    assert (lengths(attacked, pixels, order) >= 0.98 * int(255 * eps)).all()


def test_ten_classes_are_not_targeted_at_themselves(tiny, pixels):
    attacked = run(tiny, ATTACKS["pgd-linf"], pixels)
    assert torch.equal(tiny.predict(attacked.pixels), (tiny.predict(pixels) + 1) % 10)


@pytest.mark.parametrize(("name", "side"), [("lavan-1", 23), ("lavan-2", 32), ("lavan-3", 39)])
def test_lavan_changes_exactly_its_square(resnet, name, side):
    pixels = as_pixels(crops(2, 224))
    attacked = run(resnet, ATTACKS[name].model_copy(update={"steps": 2}), pixels)
    for changed, box in zip((attacked.pixels != pixels).any(1), attacked.boxes, strict=True):
        rows, columns = changed.nonzero().T
        assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == box.tolist()
        assert (box[2:] - box[:2]).tolist() == [side, side]


def test_the_iterate_of_highest_loss_is_kept():
    def peak(logits):
        return -(logits[:, 0] - 0.5).abs()

    start = torch.tensor([0.1, 0.15]).view(2, 1, 1, 1)  # The steps overshoot, and come back.
    best = ascend(lambda x: x.flatten(1), start, peak, Unbounded(), 0.3, 2, keep_best=True)
    assert best.flatten().tolist() == pytest.approx([0.4, 0.45])


@pytest.mark.parametrize("name", ["mix-linf", "mix-l2", "mix-patch", "torchattacks:PGD"])
def test_an_image_depends_on_its_seed_and_not_on_its_batch(tiny, pixels, name):
    settings = Recipe().attack(name)
    together = run(tiny, settings, pixels).pixels[4:5]
    alone, reseeded = (run(tiny, settings, pixels[4:5], [seed]).pixels for seed in (4, 99))
    assert (together == alone).float().mean() > 0.99
    assert not torch.equal(alone, reseeded)


def test_torchattacks_stay_in_budget_and_leave_the_generator_alone(tiny, pixels):
    state = torch.get_rng_state()
    attacked = run(tiny, Torchattack(name="APGD", arguments={"norm": "L2", "eps": 0.2}), pixels)
    assert torch.equal(state, torch.get_rng_state())
    assert 0 < lengths(attacked, pixels, 2).max() <= 255 * 0.2 + 1e-6


def test_a_minimal_norm_attack_survives_rounding(tiny, pixels):
    attacked = run(tiny, Torchattack(name="DeepFool"), pixels)
    assert (tiny.predict(attacked.pixels) != tiny.predict(pixels)).all()


@pytest.mark.parametrize(("name", "arguments"), [("Nope", {}), ("PGD", {"nope": 1})])
def test_wrong_torchattacks_settings(tiny, name, arguments):
    with pytest.raises(InputError, match=r"[Nn]ope"):
        check_attack(tiny, Torchattack(name=name, arguments=arguments))


@pytest.mark.parametrize("steps", [0, 10])
def test_a_success_that_rounding_undid_is_rescued_within_budget(tiny, pixels, monkeypatch, steps):
    honest, spoiled = BALLS["l2"].round, [pixels.clone()]
    monkeypatch.setattr(BALLS["l2"], "round", lambda *a: spoiled.pop() if spoiled else honest(*a))
    attacked = run(tiny, ATTACKS["pgd-l2"].model_copy(update={"rescue_steps": steps}), pixels)
    assert lengths(attacked, pixels, 2).max() <= 255
    assert ((tiny.predict(attacked.pixels) != tiny.predict(pixels)) == bool(steps)).all()


def test_a_coarse_attack_changes_neighbours_alike(tiny, pixels):
    def roughness(grain):
        settings = ATTACKS["mix-coarse"].model_copy(update={"grain": (grain,), "eps": (8 / 255,)})
        found = attack(tiny, settings, pixels, tiny.predict(pixels), range(len(pixels)))
        change = found.pixels.float() - pixels
        assert 0 < change.abs().max() <= 8
        return change.diff().abs().mean() / change.abs().mean()

    assert roughness(8) < roughness(1) / 2
