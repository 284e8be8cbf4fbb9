"""Data-parallel training of one network: steps, epochs and validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attrdet.detectors.base import Design, Standardise, detection_loss
from attrdet.recipe import Precision, Training
from attrdet.seeds import derive, seeded
from attrdet.stages.examples import Examples
from attrdet.stages.ranks import Ranks
from attrdet.victim.hardware import mixed_precision


@dataclass(frozen=True)
class Scored:
    scores: Tensor
    attacked: Tensor
    changed: Tensor  # Harmlessly.

    def accuracy(self) -> float:
        return float(((self.scores > 0) == self.attacked).double().mean())

    def loss(self) -> float:
        return float(detection_loss(self.scores.float(), self.attacked)) / len(self.scores)


class Trainer:
    """Every rank makes the same calls, each with its own share of the examples."""

    def __init__(
        self, design: Design, settings: Training, precision: Precision, ranks: Ranks
    ) -> None:
        self.design, self.settings, self.precision, self.ranks = design, settings, precision, ranks
        self.micro_batch = settings.micro_batch or (16 if ranks.device.type == "cpu" else 256)
        rate, decay = settings.learning_rate, settings.weight_decay
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(design.parameters(), rate, settings.momentum, weight_decay=decay)
            if settings.optimizer == "sgd"
            else torch.optim.AdamW(design.parameters(), rate, weight_decay=decay)
        )

    def standardise(self, examples: Examples) -> None:
        """Measures each input's mean and deviation over all ranks' examples."""
        sums = {name: torch.zeros((), dtype=torch.float64) for name in self.design.standardise}
        for batch in examples.batches(16, torch.device("cpu")):
            for name in sums:
                x = batch[name].transpose(0, 1).flatten(1).double()
                count = torch.full((len(x),), x.shape[1])
                sums[name] = sums[name] + torch.stack([count, x.sum(1), x.square().sum(1)])
        for name, layer in self.design.standardise.items():
            assert isinstance(layer, Standardise)
            count, first, second = self.ranks.total(sums[name])
            layer.fit(first / count, (second / count - (first / count) ** 2).clamp(min=0).sqrt())

    def epoch(self, examples: Examples, number: int, seed: int) -> float:
        """One pass, which `number` and `seed` determine. Returns the mean loss."""
        ranks, size = self.ranks, self.settings.batch_size
        total = int(ranks.total(torch.tensor(len(examples))))
        loss, seen = torch.zeros((), device=ranks.device), 0
        self.design.train()
        with seeded(derive(seed, number, ranks.index)):
            order = torch.randperm(len(examples)).tolist()
            for start in range(0, total, size):
                stop = min(start + size, total)
                if stop - start < 2 * ranks.count:  # Batch norm needs two examples a rank.
                    break
                # Places start to stop of the epoch are dealt to the ranks in turn.
                first, last = (len(range(ranks.index, end, ranks.count)) for end in (start, stop))
                self._set_rate(number + start / total)
                loss += self.step(examples, order[first:last], stop - start)
                seen = stop
        statistics = [buffer for name, buffer in self.design.named_buffers() if "running_" in name]
        ranks.add_up(statistics)
        for buffer in statistics:
            buffer /= ranks.count
        return float(ranks.total(loss)) / seen

    def step(self, examples: Examples, rows: Sequence[int], global_size: int) -> Tensor:
        """One update from this rank's `rows` of a global batch. Returns their summed loss."""
        while True:
            try:
                loss = self._accumulate(examples, rows, global_size)
                break
            except torch.OutOfMemoryError:
                self.micro_batch = min(self.micro_batch, len(rows)) // 2
                if self.micro_batch < 3:
                    raise
        self.ranks.add_up([p.grad for p in self.design.parameters() if p.grad is not None])
        self.optimizer.step()
        return loss

    def score(self, examples: Examples) -> Scored:
        """Every rank gets all ranks' scores."""
        ranks = self.ranks
        self.design.eval()
        with torch.no_grad(), mixed_precision(ranks.device, self.precision):
            mine = [
                torch.stack([self.design(batch).scores, batch["label"], batch["changed"]])
                for batch in examples.batches(self.micro_batch, ranks.device)
            ]
        table = torch.zeros(3, int(ranks.total(torch.tensor(len(examples)))))
        if mine:
            table[:, ranks.index :: ranks.count] = torch.cat(mine, dim=1).cpu()
        scores, attacked, changed = ranks.total(table)
        return Scored(scores, attacked.bool(), changed.bool())

    def _accumulate(self, examples: Examples, rows: Sequence[int], global_size: int) -> Tensor:
        self.optimizer.zero_grad()
        total = torch.zeros((), device=self.ranks.device)
        for part in torch.tensor(rows).tensor_split(math.ceil(len(rows) / self.micro_batch)):
            with mixed_precision(self.ranks.device, self.precision):
                loss = self.design.loss(examples.take(part.tolist(), self.ranks.device))
            (loss / global_size).backward()
            total += loss.detach()
        return total

    def _set_rate(self, epoch: float) -> None:
        settings = self.settings
        if settings.schedule == "step":
            factor = 0.1 ** (epoch // settings.step_epochs)
        else:
            factor = (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
        for group in self.optimizer.param_groups:
            group["lr"] = settings.learning_rate * factor
