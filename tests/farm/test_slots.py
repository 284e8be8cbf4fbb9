import pytest

from attrdet.farm.slots import Slots, fit


def node(cpus, gpus=0, gigabytes=64):
    return {"CPU": cpus, "GPU": gpus, "memory": gigabytes * 2**30}


@pytest.mark.parametrize(
    ("nodes", "wanted", "useful", "expected"),
    [
        ([node(2)], 4, 99, Slots(2, 1, False)),
        ([node(8)], None, 2, Slots(2, 4, False)),
        ([node(16, gigabytes=8)], None, 99, Slots(4, 4, False)),
        ([node(0), node(3), node(5)], 4, 99, Slots(4, 1, False)),
        ([node(64), node(8, 4)], None, 99, Slots(4, 2, True)),
        ([node(2, 4)], 4, 99, Slots(4, 0, True)),
    ],
)
def test_fit(nodes, wanted, useful, expected, capsys):
    assert fit(nodes, wanted, useful) == expected
    assert ("Asked for" in capsys.readouterr().err) == (expected.count < (wanted or 0))
