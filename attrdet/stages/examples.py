"""One rank's share of a split, as a detector's inputs, in a temporary file."""

import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from attrdet.detectors.base import Design, Inputs, VictimSource
from attrdet.detectors.harmless import change_harmlessly
from attrdet.seeds import derive
from attrdet.stages.batching import batched, chunk_size, stack
from attrdet.stages.ranks import Ranks
from attrdet.store.images import Pixels, decode_png
from attrdet.store.shards import Row

T = TypeVar("T")


class Examples:
    """Records of one size on local disk: random access, in memory that does not grow."""

    def __init__(self, batches: Iterable[Inputs]) -> None:
        self._file = tempfile.TemporaryFile(prefix="attrdet-")  # noqa: SIM115
        self._count = 0
        for batch in batches:
            arrays = {name: tensor.cpu().numpy() for name, tensor in batch.items()}
            self._record = np.dtype([(name, a.dtype, a.shape[1:]) for name, a in arrays.items()])
            records = np.empty(len(batch["label"]), self._record)
            for name, array in arrays.items():
                records[name] = array
            self._file.write(records.tobytes())
            self._count += len(records)

    def __len__(self) -> int:
        return self._count

    def take(self, rows: Sequence[int], device: torch.device) -> Inputs:
        records = np.empty(len(rows), self._record)
        for record, row in zip(records.view(np.uint8).reshape(len(rows), -1), rows, strict=True):
            self._file.seek(row * self._record.itemsize)
            self._file.readinto(record.data)
        tensors = {
            name: torch.from_numpy(records[name].copy()) for name in records.dtype.names or ()
        }
        if device.type == "cpu":
            return tensors
        return {name: t.pin_memory().to(device, non_blocking=True) for name, t in tensors.items()}

    def batches(self, size: int, device: torch.device) -> Iterator[Inputs]:
        return (self.take(rows, device) for rows in batched(range(len(self)), size))

    def close(self) -> None:
        self._file.close()


def prepare_examples(
    rows: Iterable[Row], design: Design, victim: VictimSource, ranks: Ranks, seed: int
) -> Examples:
    copies = (
        (row, copy)
        for row in rows
        for copy in range(1 if row["label"] else 1 + design.harmless_copies)
    )

    def picture(row: Row, copy: int) -> Pixels:
        pixels = decode_png(row["picture"])
        return change_harmlessly(pixels, derive(seed, row["source"]), copy) if copy else pixels

    def inputs(chunk: list[tuple[Row, int]]) -> dict[str, Tensor]:
        return {
            **design.inputs(victim, stack((picture(*each) for each in chunk), ranks.device)),
            "label": torch.tensor([row["label"] for row, _ in chunk]),
            "changed": torch.tensor([copy > 0 for _, copy in chunk]),
            "box": torch.tensor([row["box"] or [0, 0, 0, 0] for row, _ in chunk]),
        }

    return Examples(map(inputs, batched(_deal(copies, ranks, seed), chunk_size(ranks.device))))


def _deal(examples: Iterable[T], ranks: Ranks, seed: int) -> Iterator[T]:
    """One to each rank in every round, in a random order.

    Benign and attacked rows alternate. Dealt in turn, they would give each rank one label, which
    batch norm would pass to the network in training and not afterwards.
    """
    shuffler = random.Random(seed)
    for hand in batched(examples, ranks.count):
        shuffler.shuffle(hand)
        yield from hand[ranks.index : ranks.index + 1]
