"""Feature maps from inside any victim."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attrdet.victim import Victim
from attrdet.victim.tuning import Network


class Layers:
    def __init__(self, victim: Victim) -> None:
        self.victim = victim
        modules = dict(victim.reference.named_modules())
        found = list(self._tap(victim.probe(), list(modules), lambda maps: maps[:0])[1])
        weighted = [name for name in found if list(modules[name].parameters(recurse=False))]
        listed = [
            name
            for name in found
            if isinstance(modules[name.rpartition(".")[0]], nn.Sequential | nn.ModuleList)
        ]
        outermost = [a for a in listed if not any(a.startswith(f"{b}.") for b in listed)]
        # In the order in which they run. A victim without feature maps has neither.
        self.first, self.blocks = weighted[:1], outermost if len(outermost) > 2 else weighted

    def spread(self, depths: Sequence[float]) -> list[str]:
        """The blocks at these shares of the victim's depth."""
        count = len(self.blocks)
        places = sorted({math.ceil(depth * count) - 1 for depth in depths})
        return [self.blocks[place] for place in places if count]

    def read(
        self, images: Tensor, names: Sequence[str], reduce: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The logits, and `reduce` of each layer's N×C×H×W maps, or else of the images."""
        logits, maps = self._tap(images, names, reduce)
        return logits, [maps[name] for name in names] or [reduce(images)]

    def _tap(
        self, images: Tensor, names: Sequence[str], reduce: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        model, tuned, maps = self.victim.reference, self.victim.network, {}

        def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            batch = isinstance(output, Tensor) and output.ndim in (3, 4)
            if batch and len(output) == len(images) and output.shape != images.shape:
                with torch.autocast(images.device.type, enabled=False):
                    maps[name] = reduce(_as_maps(output)).clone()

        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if name in names and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_hook(partial(record, name)))
            # The tuned copy's format, on the original: fusion leaves no modules to hook.
            return Network(model, tuned.dtype, tuned.layout)(images), maps


def _as_maps(output: Tensor) -> Tensor:
    if output.ndim == 3:  # Tokens. Those that are no part of the picture come first.
        side = math.isqrt(output.shape[1])
        return output[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    channels_last = output.shape[1] == output.shape[2] != output.shape[3]
    return output.permute(0, 3, 1, 2) if channels_last else output
