"""Building a detector from its config, and saving and loading its weights."""

import hashlib
from collections.abc import Callable

import safetensors.torch
import torch
from torch import Tensor

from attrdet.detectors.base import Design, Findings, VictimSource
from attrdet.detectors.config import CONFIG, DetectorConfig, read_config
from attrdet.detectors.default import DetailDetector
from attrdet.detectors.paper import HeatmapClassifier
from attrdet.errors import InputError
from attrdet.recipe import Precision
from attrdet.store.folder import Folder
from attrdet.victim.hardware import mixed_precision

WEIGHTS = "model.safetensors"
DESIGNS: dict[str, Callable[[DetectorConfig], Design]] = {
    "default": DetailDetector,
    "paper": HeatmapClassifier,
}


def build(config: DetectorConfig, device: torch.device) -> Design:
    design = DESIGNS[config.design](config)
    return design.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def save(folder: Folder, config: DetectorConfig, weights: bytes) -> None:
    config = config.model_copy(update={"weights_digest": hashlib.sha256(weights).hexdigest()})
    folder.write(WEIGHTS, weights)
    folder.write(CONFIG, config.model_dump_json(indent=2, exclude_none=True).encode())


class Trained:
    """A saved detector, ready to score pictures."""

    def __init__(self, folder: Folder, device: torch.device, precision: Precision) -> None:
        self.config, self.device, self.precision = read_config(folder), device, precision
        weights = folder.read(WEIGHTS) if folder.exists(WEIGHTS) else b""
        if hashlib.sha256(weights).hexdigest() != self.config.weights_digest:
            raise InputError(
                f"{folder}/{WEIGHTS} is missing or is not the file that its config describes; "
                "copy the detector again, or delete it and train."
            )
        self._weights = weights
        self.design = build(self.config, device).eval().requires_grad_(False)
        self.design.load_state_dict(safetensors.torch.load(weights))

    def save(self, folder: Folder) -> None:
        """Over itself, or into a folder that holds no model."""
        if (folder.exists(WEIGHTS) and folder.read(WEIGHTS) != self._weights) or (
            folder.exists(CONFIG)
            and read_config(folder).weights_digest != self.config.weights_digest
        ):
            raise InputError(f"{folder} holds another model; choose another folder.")
        save(folder, self.config, self._weights)

    def examine(self, victim: VictimSource, pictures: Tensor) -> Findings:
        inputs = self.design.inputs(victim, pictures.to(self.device))
        with mixed_precision(self.device, self.precision):
            return self.design(inputs)
