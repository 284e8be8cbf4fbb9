"""Where training stands, saved without a pickle."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
from torch import Tensor

from attrdet.console import say
from attrdet.stages.trainer import Trainer

Epoch = dict[str, float]


@dataclass
class Checkpoint:
    """One detector's history so far, and the weights of its best epoch."""

    fingerprint: str
    history: list[Epoch] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best(self) -> Epoch:
        return max(self.history, key=lambda e: (e["validation_accuracy"], -e["validation_loss"]))

    def record(self, epoch: Epoch, trainer: Trainer) -> None:
        self.history.append(epoch)
        if self.best is epoch:
            self.best_weights = _snapshot(trainer.design.state_dict())

    def save(self, folder: Path, trainer: Trainer) -> None:
        moments = {
            f"{parameter}/{name}": tensor
            for parameter, state in trainer.optimizer.state_dict()["state"].items()
            for name, tensor in state.items()
        }
        parts = {
            "model": trainer.design.state_dict(),
            "best": self.best_weights,
            "moments": moments,
        }
        for name, tensors in parts.items():
            # Not save_file, whose error on a full disk is no OSError.
            (folder / f"{name}.safetensors").write_bytes(safetensors.torch.save(_snapshot(tensors)))
        progress = {"fingerprint": self.fingerprint, "history": self.history}
        (folder / "progress.json").write_text(json.dumps(progress))

    def restore(self, folder: Path, trainer: Trainer) -> None:
        """Does nothing if the folder holds another detector's training, or was cut short."""
        try:
            progress = json.loads((folder / "progress.json").read_text())
            if progress["fingerprint"] != self.fingerprint:
                return
            model, self.best_weights, moments = (
                _snapshot(safetensors.torch.load_file(folder / f"{name}.safetensors"))
                for name in ("model", "best", "moments")
            )
        except (FileNotFoundError, json.JSONDecodeError, safetensors.SafetensorError):
            say("The checkpoint is damaged, so this detector's training starts over.")
            return
        self.history = progress["history"]
        trainer.design.load_state_dict(model)
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in moments.items():
            parameter, name = key.split("/")
            state[int(parameter)][name] = tensor
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": state})


def _snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
