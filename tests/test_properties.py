"""Properties that hold for any input. The examples are the same in every run."""

import io
import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from attrdet.attacks import attack
from attrdet.recipe import BENIGN, SPLITS, Lavan, Pgd
from attrdet.stages.selection import split_of
from attrdet.store import plan, shards
from attrdet.store.images import Photo, decode_png, encode_png, read_photo, to_image
from attrdet.store.photos import Entry

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
seeds = st.integers(0, 2**63 - 1)
pictures = arrays(np.uint8, st.tuples(st.just(3), st.integers(1, 12), st.integers(1, 12)))


@st.composite
def batches(draw):
    """Noise between two levels, which takes in flat, black and white images."""
    low, high = sorted(draw(st.tuples(st.integers(0, 255), st.integers(0, 255))))
    size = (draw(st.integers(1, 3)), 3, 32, 32)
    random = np.random.default_rng(draw(seeds))
    return torch.from_numpy(random.integers(low, high, size, np.uint8, endpoint=True))


def attacked(victim, how, pixels, seed):
    classes = victim.predict(pixels)
    result = attack(victim, how, pixels, classes, [seed >> n for n in range(len(pixels))])
    assert (result.pixels.dtype, result.pixels.shape) == (torch.uint8, pixels.shape)
    return result


@seeded
@given(batches(), st.sampled_from(["linf", "l2"]), st.floats(1e-3, 2), st.data(), seeds)
def test_pgd_stays_within_its_budget_in_8_bits(tiny, pixels, norm, eps, data, seed):
    how = Pgd(
        norm=norm,
        eps=eps / 8 if norm == "linf" else eps,
        step=data.draw(st.none() | st.floats(1e-3, 1)),
        steps=data.draw(st.integers(1, 3)),
        targeted=data.draw(st.booleans()),
        rescue_steps=data.draw(st.integers(0, 2)),
    )
    change = attacked(tiny, how, pixels, seed).pixels.double() - pixels
    lengths = change.flatten(1).norm(math.inf if norm == "linf" else 2, dim=1)
    assert (lengths <= 255 * how.eps[0] + 1e-3).all()


@seeded
@given(batches(), st.floats(1e-3, 1), st.booleans(), seeds)
def test_a_patch_changes_nothing_outside_its_box(tiny, pixels, area, targeted, seed):
    result = attacked(tiny, Lavan(area=area, steps=2, targeted=targeted), pixels, seed)
    for changed, (x0, y0, x1, y1) in zip(result.pixels != pixels, result.boxes, strict=True):
        assert min(x0, y0) >= 0 and max(x1, y1) <= 32
        assert x1 - x0 == y1 - y0 < math.sqrt(area) * 32 + 1
        assert changed.sum() == changed[:, y0:y1, x0:x1].sum()


@seeded
@given(pictures, seeds, st.integers(1, 40))
def test_a_split_depends_on_neither_format_nor_victim(pixels, seed, size):
    def split(mode, format, size, interpolation):
        to_image(pixels).convert(mode).save(file := io.BytesIO(), format)
        return split_of(read_photo(file, size, interpolation), seed)

    assert split("RGB", "PNG", 32, "bilinear") == split("RGB", "BMP", size, "bicubic")
    assert split("RGB", "PNG", 32, "bilinear") == split("RGBA", "TIFF", size, "nearest")


@seeded
@given(seeds)
def test_splits_are_60_20_20(seed):
    counts = Counter(split_of(Photo(None, (1, 1), True, f"{n:032x}"), seed) for n in range(2000))
    assert np.allclose([counts[split] / 2000 for split in SPLITS], [0.6, 0.2, 0.2], atol=0.05)


@seeded
@given(st.lists(st.text(min_size=1), min_size=1, unique=True), st.data(), seeds)
def test_a_plan_ignores_the_listings_order_and_only_grows(names, data, seed):
    def grown(before, names):
        listing = plan.list_photos([Entry(name, "", 1) for name in names], None, True)
        return plan.append(before, plan.unplanned(before, listing, seed, None), 3)

    some = names[: data.draw(st.integers(1, len(names)))]
    first = grown(plan.PLAN.empty_table(), some)
    assert first.equals(grown(plan.PLAN.empty_table(), data.draw(st.permutations(some))))
    second = grown(first, names)
    assert second[: len(first)].equals(first)
    every = plan.shards_of(second, range(plan.count_shards(second)))
    assert sorted(source for shard in every for source in shard.sources) == sorted(names)


@st.composite
def rows(draw):
    name = draw(st.sampled_from([BENIGN, "pgd-linf", "torchattacks:CW"]))
    return {
        "source": draw(st.text()),
        "split": draw(st.sampled_from(SPLITS)),
        "attack": name,
        "label": int(name != BENIGN),
        "true_class": draw(st.integers(0, 30_000)),
        "predicted_class": draw(st.integers(0, 30_000)),
        "box": draw(st.none() | st.lists(st.integers(0, 999), min_size=4, max_size=4)),
        "image": draw(pictures),
    }


@seeded
@given(st.lists(rows(), min_size=1, max_size=5), st.sampled_from([1, shards.ROWS_PER_GROUP + 1]))
def test_a_shard_gives_back_its_rows(given_rows, copies):
    written = given_rows * copies
    stored = [r | {"image": {"bytes": encode_png(r["image"]), "path": None}} for r in written]
    shard = shards.encode(stored, [])
    assert pq.ParquetFile(pa.BufferReader(shard)).read().to_pylist() == stored
    for split in SPLITS:
        found = shards.read_rows(pa.BufferReader(shard), split, None, "image")
        for row, expected in zip(found, (r for r in written if r["split"] == split), strict=True):
            assert np.array_equal(decode_png(row.pop("picture")), expected["image"])
            assert row.items() <= expected.items()
