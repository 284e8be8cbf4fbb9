import numpy as np
import pytest

from attrdet.detectors.calibration import Calibration, threshold_for


@pytest.mark.parametrize(("photos", "rate"), [(199, 0.005), (300, 0.05), (9, 0.005)])
def test_new_photos_meet_the_supported_rate(photos, rate):
    random = np.random.default_rng(0)
    # With scores uniform on [0, 1], a threshold's true false-alarm rate is one minus it.
    rates = [1 - threshold_for(random.random(photos).tolist(), rate) for _ in range(2000)]
    assert np.mean(rates) == pytest.approx(Calibration.on([0] * photos, rate).supported, rel=0.1)


def test_a_few_low_scores_do_not_lower_the_threshold():
    assert threshold_for([-9, -7], 0.005) == 0
