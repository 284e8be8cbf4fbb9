import pickle
from itertools import product

import numpy as np
import pytest
import safetensors.torch
import scipy.ndimage
import timm
import torch
from torch import nn

from attrdet.detectors.rivals import RIVALS, choose
from attrdet.detectors.rivals.bagnet import BagNet
from attrdet.detectors.rivals.base import Candidate, Pairs
from attrdet.detectors.rivals.fitting import regressions, tune
from attrdet.detectors.rivals.layers import Layers
from attrdet.detectors.rivals.loading import build
from attrdet.detectors.rivals.squeezing import median
from attrdet.errors import InputError
from attrdet.recipe import Lavan
from attrdet.victim import Victim, to_unit
from attrdet.victim.loading import prepare
from tests.helpers import CPU

PATCH = Lavan(area=(0.02,))


def rival(name, victim, size=None):
    return build(choose(name)[0], lambda: victim, size or victim.traits.size, {"patch": PATCH})


def victim_from(model, size):
    return Victim(*prepare(model, size), "fp32", CPU)


class Brightness(nn.Module):
    """Class 1 for bright images. It is linear, so black and white are a patch's worst cases."""

    def forward(self, x):
        lead = 20 * (x.mean((1, 2, 3)) - 0.5)
        return torch.stack([-lead, lead], dim=1)


@pytest.mark.parametrize("answer", [0, 1])
def test_no_patch_anywhere_beats_the_certificate(answer):
    size, side, threshold = 18, 3, 0.52
    guard = rival("patchguard++", victim_from(Brightness(), size))
    candidate = list(guard.candidates(None, PATCH))[answer]
    key = ("local model", "victim")[answer]
    levels = torch.tensor([0.3, 0.488, 0.494, 0.499, 0.501, 0.506, 0.512, 0.7])
    images, truth = levels.view(-1, 1, 1, 1).repeat(1, 3, size, size), (levels > 0.5).long()
    clean = guard.features(images)
    certified = candidate.certify(clean, truth, threshold)
    assert (candidate.score(clean)[certified] <= threshold).all()

    patched = []
    for top, left, colour in product(range(size - side + 1), range(size - side + 1), (0, 1)):
        patched.append(images.clone())
        patched[-1][..., top : top + side, left : left + side] = colour
    features = guard.features(torch.cat(patched))
    wrong = features[key].view(-1, len(images)) != truth
    evaded = wrong & (candidate.score(features).view(-1, len(images)) <= threshold)
    assert not evaded[:, certified].any()
    # The test has teeth: patches do flip certified images, and do get past on the others.
    assert wrong[:, certified].any()
    assert evaded[:, ~certified].any()


def test_some_mask_hides_each_patch_entirely(tiny, pixels):
    guard, side = rival("patchguard++", tiny), 5
    image = to_unit(pixels[:1])
    name = f"confidences {guard.window(PATCH)}"
    patched = image.repeat(28, 1, 1, 1)
    for place in range(28):
        patched[place, :, place : place + side, 27 - place : 27 - place + side] = 1
    change = (guard.features(patched)[name] - guard.features(image)[name]).abs()
    assert (change.amin(1) < 1e-6).all()
    assert (change.amax(1) > 1e-4).all()


def test_bagnet_loads_from_safetensors_only_and_sees_33_pixels(tiny, tmp_path):
    weights = BagNet(10).state_dict()
    safetensors.torch.save_file(weights, tmp_path / "bagnet.safetensors")
    guard = rival(f"patchguard++={tmp_path}/bagnet.safetensors", tiny, size=49)
    image = torch.rand(1, 3, 49, 49, requires_grad=True)
    local = guard.local_logits(image)
    assert local.shape == (1, guard.geometry[2] ** 2, 10) == (1, 9, 10)
    local[0, 4].sum().backward()
    rows, columns = image.grad[0].abs().sum(0).nonzero().T
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (8, 40, 8, 40)

    (tmp_path / "bagnet.pth").write_bytes(pickle.dumps({}))
    with pytest.raises(InputError, match="safetensors"):
        rival(f"patchguard++={tmp_path}/bagnet.pth", tiny).local_logits(image)


@pytest.fixture(scope="module")
def vit():
    options = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 4, "num_classes": 10}
    return victim_from(timm.create_model("vit_tiny_patch16_224", **options), 32)


def test_a_transformers_blocks_are_found(vit):
    layers = Layers(vit)
    assert layers.first == ["1.patch_embed.proj"]
    assert layers.blocks == [f"1.blocks.{index}" for index in range(4)]
    _, (maps,) = layers.read(vit.probe(), layers.spread([0.5]), lambda maps: maps)
    assert maps.shape == (2, 24, 4, 4)


@pytest.mark.parametrize("name", RIVALS)
def test_features_of_an_image_do_not_depend_on_its_batch(name, vit, pixels):
    each, images = rival(name, vit), to_unit(pixels[:3])
    together, alone = each.features(images), each.features(images[2:])
    for key, values in together.items():
        torch.testing.assert_close(values[2:], alone[key], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("side", [2, 3])
def test_the_median_is_scipys(side, pixels):
    expected = scipy.ndimage.median_filter(to_unit(pixels), (1, 1, side, side), mode="nearest")
    np.testing.assert_array_equal(median(side, to_unit(pixels)), expected)


def test_tuning_takes_the_best_candidate_and_the_middle_of_its_gap():
    benign = {"weak": torch.tensor([0.0, 2, 4]), "strong": torch.tensor([0.0, 1, 2])}
    attacked = {"weak": torch.tensor([1.0, 3, 5]), "strong": torch.tensor([6.0, 7, 8])}
    candidates = [Candidate(name, lambda f, name=name: f[name]) for name in benign]
    tuned = tune(candidates, Pairs(benign, attacked))
    assert (tuned.candidate.setting, tuned.threshold, tuned.accuracy) == ("strong", 4, 1)


def test_regression_finds_a_signal_among_more_features_than_photos():
    noise = torch.randn(4, 40, 300, generator=torch.Generator().manual_seed(0))
    train, validation = (Pairs({"x": noise[i]}, {"x": noise[i + 1] + 0.5}) for i in (0, 2))
    assert tune(regressions("x", lambda f: f["x"], train), validation).accuracy > 0.95


@pytest.mark.parametrize("text", ["spectra", "spectral,", "spectral=x", "patchguard++=missing"])
def test_a_bad_name_is_refused(text):
    with pytest.raises(InputError):
        choose(text)
