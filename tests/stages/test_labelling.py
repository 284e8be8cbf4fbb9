import numpy as np
import pytest

from attrdet.errors import InputError
from attrdet.stages.labelling import diagnosis
from tests.helpers import as_pixels, crops, generate_here, quick_recipe


def answers(classes, accuracy, photos=100, seed=0):
    """True classes, and the predictions of a victim that guesses where it fails."""
    random = np.random.default_rng(seed)
    truth, guesses = random.integers(classes, size=(2, photos))
    return truth, np.where(random.random(photos) < accuracy, truth, guesses)


@pytest.mark.parametrize(("classes", "accuracy"), [(2, 0.95), (10, 0.9), (1000, 0.7)])
def test_another_order_is_diagnosed(classes, accuracy):
    truth, predictions = answers(classes, accuracy)
    assert diagnosis(truth, predictions, 0.8, classes) is None
    assert "another order" in diagnosis(classes - 1 - truth, predictions, 0.8, classes)
    if classes > 2:
        assert "count from 1" in diagnosis(truth + 1, predictions, 0.8, classes)


@pytest.mark.parametrize("classes", [2, 10, 100, 1000])
def test_a_weak_victim_passes(classes):
    for seed in range(30):
        for photos in (20, 100):
            truth, guesses = answers(classes, 0, photos, seed)
            assert diagnosis(truth, guesses, 1.5 / classes, classes) is None
            assert diagnosis(truth, np.zeros_like(truth), 1.0, classes) is None


def test_wrong_labels_stop_the_run_before_it_begins(tiny, photos, tmp_path):
    def generate(labels, limit):
        rows = "".join(f"{n:03d}.png,{label}\n" for n, label in enumerate(labels))
        (tmp_path / "l.csv").write_text(f"file,label\n{rows}")
        recipe = quick_recipe(selection={"max_subject": 0.001})
        return generate_here(
            photos, tmp_path / "run", recipe, labels=f"{tmp_path}/l.csv", limit=limit
        )

    predictions = tiny.predict(as_pixels(photo.resize((32, 32), 2) for photo in crops(40, 40)))
    from_one = (predictions.numpy() + 1) % 10
    with pytest.raises(InputError, match=r"agrees with 0 of 40 labels.*count from 1"):
        generate(from_one, None)
    assert not (tmp_path / "run/run.json").exists()
    assert generate(from_one, 10).run.complete_receipts()
    assert generate(np.arange(40) % 10, None).run.complete_receipts()
