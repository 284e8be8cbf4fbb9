"""Which photos a run holds, and in which shard. A plan only ever grows."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from attrdet.console import say
from attrdet.errors import InputError
from attrdet.seeds import derive
from attrdet.store.images import SUFFIXES, is_image_name
from attrdet.store.labels import path_key

LISTING = pa.schema([("source", pa.string()), ("label", pa.string()), ("size", pa.int64())])
PLAN = LISTING.append(pa.field("shard", pa.int64()))


@dataclass(frozen=True)
class Shard:
    index: int
    sources: list[str]
    labels: list[str]

    def __str__(self) -> str:
        return f"shard {self.index}"


def list_photos(
    files: Iterable[tuple[str, int]], labels: Mapping[str, str] | None, use_folders: bool
) -> pa.Table:
    """A photo's label is its row in `labels`, else its folder's name, else empty."""
    sources, names, sizes, unlisted = [], [], [], 0
    for source, size in files:
        if not is_image_name(source):
            continue
        parent, _, base = source.rpartition("/")
        label: str | None = parent.rpartition("/")[2] if use_folders else ""
        if labels is not None:
            label = labels.get(path_key(source)) or labels.get(path_key(base))
        if label is None:
            unlisted += 1
            continue
        sources.append(source)
        names.append(label)
        sizes.append(size)
    if not sources and unlisted:
        raise InputError("The labels file names none of the photos; list their paths below IMAGES.")
    if not sources:
        raise InputError(f"No photos found; give a folder of {', '.join(SUFFIXES)} files.")
    if unlisted:
        say(f"Left out {unlisted} photos that have no row in the labels file.")
    if labels is not None and len(labels) > len(sources):
        say(f"{len(labels) - len(sources)} rows of the labels file match no photo.")
    return pa.table([sources, names, sizes], schema=LISTING)


def unplanned(plan: pa.Table, listing: pa.Table, seed: int, limit: int | None) -> pa.Table:
    """The photos to add, in an order that the seed decides, so a limit takes a fair sample."""
    places = pc.index_in(listing["source"], plan["source"])
    planned, now = plan.take(places.drop_null()), listing.filter(places.is_valid())
    for column, what in (("label", "another label"), ("size", "other contents")):
        if len(changed := now.filter(pc.not_equal(now[column], planned[column]))):
            raise InputError(
                f"{changed['source'][0]} had {what} when this run began; "
                "restore it, or choose another --out."
            )
    if limit is not None and limit < len(plan):
        raise InputError(f"This run has {len(plan)} photos; raise --limit or choose another --out.")
    new = listing.filter(places.is_null())
    names = (name for batch in new["source"].chunks for name in batch.to_pylist())
    order = np.fromiter((derive(seed, name) for name in names), np.int64).argsort()
    return new.take(order[: None if limit is None else limit - len(plan)])


def append(plan: pa.Table, new: pa.Table, shard_size: int) -> pa.Table:
    shards = count_shards(plan) + np.arange(len(new)) // shard_size
    return pa.concat_tables([plan, new.append_column(PLAN.field("shard"), pa.array(shards))])


def count_shards(plan: pa.Table) -> int:
    return plan["shard"][-1].as_py() + 1 if len(plan) else 0


def shards_of(plan: pa.Table, indices: Iterable[int]) -> Iterator[Shard]:
    numbers = plan["shard"].to_numpy()
    for index in indices:
        start, stop = np.searchsorted(numbers, [index, index + 1])
        rows = plan.slice(start, stop - start)
        yield Shard(index, rows["source"].to_pylist(), rows["label"].to_pylist())


def default_shard_size(photos: int, max_subject: float, gpu: bool) -> int:
    """Small enough to keep every worker busy to the end, large enough to fill its batches."""
    largest = 4096 if max_subject <= 0.5 else 128  # The paper's filter keeps one photo in fifty.
    if gpu:
        return min(largest, max(4, photos // 8))
    return 4 if photos < 16 else min(largest, 8 * max(1, photos // 512))
