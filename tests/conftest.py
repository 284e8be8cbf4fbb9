import os

import pytest

from attrdet.farm.embedded import SETTINGS
from attrdet.victim import Victim
from tests.helpers import CPU, TINY, as_pixels, crops, write_photos

os.environ.update(SETTINGS)  # Before any test imports Ray.
os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session")
def tiny():
    return Victim.load(TINY, precision="fp32", device=CPU)


@pytest.fixture(scope="session")
def resnet():
    return Victim.load("resnet18.tv_in1k", precision="fp32", device=CPU)


@pytest.fixture
def pixels():
    return as_pixels(crops(6, 32))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 40)
