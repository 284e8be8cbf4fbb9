import pytest
from scipy.stats import binomtest

from attrdet.detectors.config import DetectorConfig
from attrdet.report.metrics import aggregate, auroc_interval, measure, wilson


def test_counts_and_scores():
    result = measure([-3, -2, -1, 2], [-1.5, -0.5, 1, 3], threshold=0)
    assert [result[key] for key in ("tp", "fp", "tn", "fn", "n")] == [2, 1, 3, 2, 8]
    assert (result["accuracy"], result["f1"], result["auroc"]) == (5 / 8, 4 / 7, 12 / 16)
    for metric in ("accuracy", "f1", "auroc"):
        low, high = result[f"{metric}_ci"]
        assert 0 < low < result[metric] < high < 1


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_wilson_matches_scipy(hits):
    expected = binomtest(hits, 20).proportion_ci(method="wilson")
    assert wilson(hits, 20) == pytest.approx(list(expected), abs=1e-6)


def test_a_perfect_auroc_is_less_certain_on_fewer_images():
    assert auroc_interval(1, 5, 5)[0] < auroc_interval(1, 500, 500)[0] < 1


def test_an_attack_is_scored_against_its_own_benign_twins():
    scores = [("a", "none", -1), ("b", "none", 5), ("a", "pgd", 1)]
    rows = [{"detector": "d", "source": s, "attack": a, "score": x} for s, a, x in scores]
    (result,) = aggregate(rows, [DetectorConfig.model_construct(name="d")], ["pgd", "untested"])
    assert (result["attack"], result["n"], result["accuracy"]) == ("pgd", 2, 1)
