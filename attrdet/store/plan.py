"""Which photos a run holds, and in which shard. A plan only ever grows."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from attrdet.console import say
from attrdet.errors import InputError
from attrdet.seeds import derive
from attrdet.store.archives import PARQUET
from attrdet.store.images import SUFFIXES
from attrdet.store.labels import path_key
from attrdet.store.photos import Entry

LISTING = pa.schema(
    zip(Entry._fields, (pa.string(), pa.string(), pa.int64(), pa.binary(), pa.int64()), strict=True)
)
PLAN = LISTING.append(pa.field("shard", pa.int64()))


@dataclass(frozen=True)
class Shard:
    index: int
    entries: list[Entry]

    @property
    def sources(self) -> list[str]:
        return [entry.source for entry in self.entries]

    def __str__(self) -> str:
        return f"shard {self.index}"


def list_photos(found: Iterable[Entry], labels: Mapping[str, str] | None, own: bool) -> pa.Table:
    """A photo's label is its row in `labels`, else with `own` the one it came with, else empty."""
    unlisted = 0

    def labelled() -> Iterator[Entry]:
        nonlocal unlisted
        for entry in found:
            if labels is None:
                yield entry if own else entry._replace(label="")
            elif label := _look_up(labels, path_key(entry.source)):
                yield entry._replace(label=label)
            else:
                unlisted += 1

    entries, batches = labelled(), []
    while batch := list(islice(entries, 2**14)):
        batches.append(pa.record_batch(list(zip(*batch, strict=True)), schema=LISTING))
    listing = pa.Table.from_batches(batches, LISTING)
    if not len(listing) and unlisted:
        raise InputError("The labels file names none of the photos; list their paths below IMAGES.")
    if not len(listing):
        raise InputError(
            f"No photos found; give a folder of {', '.join(SUFFIXES)}, .tar or .parquet files."
        )
    if unlisted:
        say(f"Left out {unlisted} photos that have no row in the labels file.")
    if labels is not None and len(labels) > len(listing):
        say(f"{len(labels) - len(listing)} rows of the labels file match no photo.")
    return listing


def _look_up(labels: Mapping[str, str], path: str) -> str | None:
    """By the longest ending of the path that has a row, down to the file's name."""
    while path and path not in labels:
        path = path.partition("/")[2]
    return labels.get(path)


def mend(
    plan: pa.Table, listing: pa.Table, unreadable: Collection[str], missing: Collection[str]
) -> tuple[pa.Table, set[int]]:
    """Takes in unreadable photos that were replaced or came back. Also returns their shards."""
    suspects = pa.array(list(unreadable), pa.string())
    now = {e.source: e for e in entries_of(listing.filter(pc.is_in(listing["source"], suspects)))}
    pieces, shards, start = [], set(), 0
    for row in np.flatnonzero(pc.is_in(plan["source"], suspects)).tolist():
        (was,), shard = entries_of(plan.slice(row, 1)), plan["shard"][row].as_py()
        entry = now.get(was.source)
        if entry and entry.size and (entry.size != was.size or entry.source in missing):
            replacement = pa.Table.from_pylist([entry._asdict() | {"shard": shard}], PLAN)
            pieces += [plan[start:row], replacement]
            start = row + 1
            shards.add(shard)
    return pa.concat_tables([*pieces, plan[start:]]), shards


def unplanned(plan: pa.Table, listing: pa.Table, seed: int, limit: int | None) -> pa.Table:
    """The photos to add, in an order that the seed decides, so a limit takes a fair sample."""
    places = pc.index_in(listing["source"], plan["source"])
    planned, now = plan.take(places.drop_null()), listing.filter(places.is_valid())
    changes = {"label": "another label", "size": "other contents", "offset": "another place"}
    for column, what in changes.items():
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
    return _rows_in_order(new.take(order[: None if limit is None else limit - len(plan)]))


def _rows_in_order(photos: pa.Table) -> pa.Table:
    """Parquet is read a group of rows at a time, so a shard gets neighbours."""
    is_row = pc.ends_with(photos["file"], PARQUET, ignore_case=True).fill_null(False)
    if not pc.any(is_row).as_py():
        return photos
    rows = photos.filter(is_row).sort_by([("file", "ascending"), ("offset", "ascending")])
    return pa.concat_tables([photos.filter(pc.invert(is_row)), rows])


def append(plan: pa.Table, new: pa.Table, shard_size: int) -> pa.Table:
    shards = count_shards(plan) + np.arange(len(new)) // shard_size
    return pa.concat_tables([plan, new.append_column(PLAN.field("shard"), pa.array(shards))])


def count_shards(plan: pa.Table) -> int:
    return plan["shard"][-1].as_py() + 1 if len(plan) else 0


def entries_of(photos: pa.Table) -> list[Entry]:
    return list(map(Entry, *(photos[name].to_pylist() for name in Entry._fields)))


def shards_of(plan: pa.Table, indices: Iterable[int]) -> Iterator[Shard]:
    numbers = plan["shard"].to_numpy()
    for index in indices:
        start, stop = np.searchsorted(numbers, [index, index + 1])
        yield Shard(index, entries_of(plan.slice(start, stop - start)))


def default_shard_size(photos: int, max_subject: float, gpu: bool) -> int:
    """Small enough to keep every worker busy to the end, large enough to fill its batches."""
    largest = 4096 if max_subject <= 0.5 else 128  # The paper's filter keeps one photo in fifty.
    if gpu:
        return min(largest, max(4, photos // 8))
    return 4 if photos < 16 else min(largest, 8 * max(1, photos // 512))
