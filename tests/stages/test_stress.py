import pytest
import torch

from attrdet import Detector, InputError
from attrdet.attacks.adaptive import Bounds, orthogonal_pgd
from attrdet.detectors.surrogate import surrogate
from attrdet.recipe import Recipe
from attrdet.report.stress import STRESS, Stress
from attrdet.report.tables import stress_tables
from attrdet.stages import stress, stresser
from attrdet.stages.evaluate import evaluate_in_process
from attrdet.stages.ranks import Ranks
from attrdet.stages.syllabus import plan_training
from attrdet.stages.train import train_detectors
from attrdet.victim import to_unit
from tests.helpers import CPU, TINY, generate_here


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    quick = {"attack_settings": {"mix-patch": {"steps": 5}}, "training": {"epochs": 4}}
    recipe = Recipe(victim=TINY, precision="fp32").changed(quick)
    run = generate_here(photos, tmp_path_factory.mktemp("run"), recipe).run
    train_detectors(plan_training(run, recipe, TINY), Ranks(CPU), lambda *_: None, None)
    return run


def test_orthogonal_pgd_fools_a_classifier_and_the_detector_that_watches_it():
    """The detector reads most of the classifier's direction, so a plain attack alarms it."""
    weights, other = torch.randn(2, 3 * 8 * 8, generator=torch.Generator().manual_seed(0))
    pixels = torch.full((1, 3, 8, 8), 128, dtype=torch.uint8)
    images = to_unit(pixels)

    def judge(x):
        change = (x - images).flatten(1)
        return torch.stack([torch.ones(len(x)), change @ weights], 1), change @ (weights + other)

    assert judge(images + 8 / 255 * weights.sign().view_as(images))[1] > 1
    bounds = Bounds(images - 8 / 255, images + 8 / 255)
    found = orthogonal_pgd(judge, pixels, torch.tensor([0]), bounds, 2 / 255, 40)
    logits, score = judge(to_unit(found))
    assert logits.argmax() == 1
    assert score < 0
    assert (found.int() - 128).abs().max() <= 8


def test_the_surrogate_has_the_detectors_score_and_a_gradient_that_lowers_it(run, pixels):
    detector = Detector(run.folder, TINY, "fp32", "cpu")
    images = to_unit(pixels).requires_grad_()
    _, scores = surrogate(detector.victim, detector.design)(images)
    real = torch.tensor([verdict.score for verdict in detector(pixels)])
    assert scores.tolist() == pytest.approx(real.tolist(), abs=0.05)
    (grad,) = torch.autograd.grad(scores.sum(), images)
    lower, higher = (
        torch.tensor([v.score for v in detector((images.detach() + way * grad.sign()).clamp(0, 1))])
        for way in (-1 / 255, 1 / 255)
    )
    assert (lower < higher).all()


def test_stress_reports_every_trial_and_resumes(run, monkeypatch):
    monkeypatch.setattr(stresser, "ROUNDS", (4, 4))
    monkeypatch.setattr(stress, "UNSEEN", ("mix-linf", "pgd-linf", "torchattacks:MIFGSM"))
    evaluate_in_process(run, TINY, CPU, stress=3)
    found = Stress.model_validate_json(run.folder.read(STRESS))
    assert [trial.attack for trial in found.unseen] == ["pgd-linf", "torchattacks:MIFGSM"]
    assert [trial.eps for trial in found.sweep] == [0.5, 1, 2, 4, 8, 16]
    assert found.sweep[0].fooled <= found.sweep[-1].fooled == 3
    assert found.strict_threshold <= found.threshold
    for budget in ("3% of the image", "2/255", "8/255", "unbounded"):
        rounds = [trial for trial in found.adaptive if trial.budget == budget]
        first, last = rounds[0], rounds[-1]
        assert [trial.steps for trial in rounds] == ([4] if first.evaded_strict == 3 else [4, 8])
        assert first.evaded_strict <= last.evaded_strict <= last.evaded <= last.fooled
    assert {"clean", "jpeg", "sticker"} < {each.kind for each in found.harmless}
    assert "unbounded" in stress_tables(found)
    assert b"orthogonal-pgd" in run.folder.read("report/index.html")

    monkeypatch.delattr(stresser, "perform")
    evaluate_in_process(run, TINY, CPU, stress=3)
    assert Stress.model_validate_json(run.folder.read(STRESS)) == found


@pytest.mark.parametrize(("strict", "steps"), [(1e9, [10]), (-1e9, [10, 11])])
def test_an_adaptive_attack_goes_on_until_it_has_every_photo(
    run, pixels, monkeypatch, strict, steps
):
    monkeypatch.setattr(stresser, "ROUNDS", (10, 1))
    attacker = stresser.Stresser(Detector(run.folder, TINY), [("photo", pixels[0].numpy())])
    attacker.strict = strict
    found = attacker.perform(stress.Strain("adaptive", eps=stress.UNBOUNDED))
    assert [trial.steps for trial in found.trials] == steps


def test_stress_needs_the_default_detector(run):
    with pytest.raises(InputError, match="default detector"):
        stress.StressTest(run, [], {}, 3)
