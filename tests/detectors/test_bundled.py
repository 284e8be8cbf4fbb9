"""The bundled detector, on photos that it has never seen."""

import json

import numpy as np
import pytest
import skimage.data
from PIL import Image

from attrdet import Detector
from attrdet.attacks import attack
from attrdet.detectors.harmless import CHANGES
from attrdet.recipe import ATTACKS
from attrdet.stages.detect import _rescale
from attrdet.store.images import read_photo, to_image
from tests.helpers import as_pixels, attrdet


@pytest.fixture(scope="module")
def detector():
    return Detector(device="cpu")


@pytest.fixture(scope="module")
def clean():
    photos = (skimage.data.chelsea(), skimage.data.coffee())
    return as_pixels(Image.fromarray(photo).resize((224, 224)) for photo in photos)


def attacked(detector, pixels, name, **changes):
    victim, settings = detector.victim, ATTACKS[name].model_copy(update=changes)
    result = attack(victim, settings, pixels, victim.predict(pixels), range(len(pixels)))
    assert (victim.predict(result.pixels) != victim.predict(pixels)).all()
    return result


def test_benign_photos_pass_and_keep_their_class(detector, clean):
    for verdict in detector(clean, repair=True):
        assert (verdict.attacked, verdict.box) == (False, None)
        assert verdict.repaired_class == verdict.predicted_class


@pytest.mark.parametrize("name", ["pgd-linf", "pgd-l2"])
def test_pixel_attacks_are_flagged(detector, clean, name):
    verdicts = detector(attacked(detector, clean, name, steps=(20,)).pixels, repair=True)
    for verdict in verdicts:
        assert (verdict.attacked, verdict.box) == (True, None)
        assert verdict.repaired_class != verdict.predicted_class


def test_harmless_changes_pass_in_either_precision(detector, clean):
    images = [change(to_image(clean[1].numpy()), np.random.default_rng(0)) for change in CHANGES]
    for judge in (detector, Detector(precision="fp32", device="cpu")):
        assert not any(verdict.attacked for verdict in judge(images))


def test_a_patch_is_boxed_repaired_and_explained(detector, clean, tmp_path):
    patched = attacked(detector, clean[1:], "lavan-3")
    image = to_image(patched.pixels[0].numpy())
    image.save(tmp_path / "a.png")
    options = ("--json", "--repair", "--explain", "why")
    out, err = attrdet("detect", "a.png", "a.png", *options, cwd=tmp_path)
    verdict = json.loads(out.splitlines()[0])
    assert "bundled" in err
    assert verdict["box"] == pytest.approx(patched.boxes[0].tolist(), abs=6)
    assert verdict["repaired_class"] == detector.victim.predict(clean[1:])
    assert len(list((tmp_path / "why").iterdir())) == 2
    assert Image.open(tmp_path / verdict["explanation"]).width == 896


def test_a_box_is_given_in_the_files_own_pixels():
    photo = read_photo(Image.new("RGB", (448, 112)), 224, "bilinear")
    assert _rescale([10, 21, 50, 224], photo) == (20, 10, 100, 112)
