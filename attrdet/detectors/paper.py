"""The paper's detector: an image classifier, trained from scratch on one kind of heat map."""

from typing import Any

import timm
from torch import Tensor, nn

from attrdet.attributions import heatmaps
from attrdet.detectors.base import Design, Findings, Inputs, VictimSource, in_fp32
from attrdet.detectors.config import DetectorConfig
from attrdet.errors import InputError
from attrdet.store.shards import heatmap_column
from attrdet.victim import Victim


class HeatmapClassifier(Design):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__(heatmap=3)
        assert config.attribution and config.attribution_settings and config.architecture
        self.attribution, self.settings = config.attribution, config.attribution_settings
        self.column = heatmap_column(config.attribution)
        self.body = _backbone(config.architecture, config.image_size)
        self.head = nn.Linear(self.body.head_hidden_size, 2)

    def pictures(self, victim: Victim, pixels: Tensor) -> Tensor:
        maps = heatmaps(victim, [self.attribution], self.settings, pixels, victim.predict(pixels))
        return maps[self.attribution]

    def inputs(self, victim: VictimSource, pictures: Tensor) -> Inputs:
        return {"heatmap": pictures}

    def forward(self, inputs: Inputs) -> Findings:
        logits = in_fp32(self.head, self.body(self.standardise["heatmap"](inputs["heatmap"])))
        # The logistic loss of this difference is the cross entropy of the two outputs.
        return Findings(logits[:, 1] - logits[:, 0])


def check_architecture(architecture: str) -> None:
    if not timm.is_model(architecture):
        raise InputError(f"Unknown architecture {architecture!r}; use a timm name, as resnet101.")


def _backbone(architecture: str, size: int) -> Any:
    check_architecture(architecture)
    options: dict[str, Any] = {}
    if architecture.startswith("resnet"):
        options["zero_init_last"] = False  # As in torchvision, which the paper trains.
    if getattr(timm.get_pretrained_cfg(architecture), "fixed_input_size", False):
        options["img_size"] = size
    return timm.create_model(architecture, num_classes=0, **options)
