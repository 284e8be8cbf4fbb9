"""The default detector: one small network for all attacks, which also boxes patches."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attrdet.detectors.base import Design, Findings, Inputs, VictimSource, detection_loss, in_fp32
from attrdet.detectors.config import DetectorConfig
from attrdet.detectors.evidence import CELL, CHANNELS, evidence

WIDTH = 32


class DetailDetector(Design):
    """A head for pixel attacks and a head for patches; the score is the higher of the two."""

    harmless_copies = 3

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__(**CHANNELS)
        self.size = config.image_size
        self.texture = nn.Sequential(
            _conv(CHANNELS["residual"], 16, stride=2),
            _conv(16, WIDTH - CHANNELS["attribution"], stride=2),
        )
        self.fine = _conv(WIDTH, WIDTH)
        self.coarse = nn.Sequential(
            _conv(WIDTH, 48, stride=2), _conv(48, 64, stride=2), _conv(64, WIDTH)
        )
        self.locate = nn.Sequential(_conv(WIDTH, 16), nn.Conv2d(16, 1, 1))
        numbers = CHANNELS["alignment"] + CHANNELS["response"]
        self.pixel, self.patch = _head(WIDTH + numbers), _head(WIDTH + 1 + numbers)
        nn.init.constant_(self.get_parameter("locate.1.bias"), -4)  # Few cells hold a patch.

    def inputs(self, victim: VictimSource, pictures: Tensor) -> Inputs:
        return evidence(victim(), pictures)

    def forward(self, inputs: Inputs) -> Findings:
        pixel, patch, cells = self._assess(inputs)
        patched = patch > pixel.clamp(max=0)
        boxes = _box(cells, self.size) * patched[:, None]
        return Findings(pixel.maximum(patch), boxes, inputs.get("classes"))

    def loss(self, batch: Inputs) -> Tensor:
        patched, axes = batch["box"].any(1), [a for a in (-1, -2) if torch.rand(()) < 0.5]
        # Patches are not mirrored: a victim's have a grain, which tells them from stickers.
        maps = {
            name: batch[name].where(patched.view(-1, 1, 1, 1), batch[name].flip(axes))
            for name in ("residual", "attribution")
        }
        pixel, patch, cells = self._assess({**batch, **maps})
        cover = _cover(batch["box"], cells.shape[-1])
        located = F.binary_cross_entropy_with_logits(cells, cover, reduction="none")
        return (
            detection_loss(pixel, batch["label"].bool() & ~patched)
            + detection_loss(patch, patched)
            + 30 * located.mean((1, 2)).sum()
        )

    def _assess(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """The log-odds of a pixel attack, of a patch, and that each cell lies in a patch."""
        x = {name: standardise(inputs[name]) for name, standardise in self.standardise.items()}
        texture = self.texture(x["residual"])
        fine = self.fine(torch.cat([texture, x["attribution"].to(texture.dtype)], dim=1))
        coarse = self.coarse(fine)
        cells = self.locate(fine + F.interpolate(coarse, fine.shape[-2:])).float()
        peak = F.avg_pool2d(cells, 3, 1, padding=1, count_include_pad=False).amax((2, 3)) / 4
        numbers, coarse = [x["alignment"], x["response"]], coarse.float()
        pixel = in_fp32(self.pixel, torch.cat([coarse.mean((2, 3)), *numbers], dim=1))
        patch = in_fp32(self.patch, torch.cat([coarse.amax((2, 3)), peak, *numbers], dim=1))
        return pixel[:, 0], patch[:, 0], cells[:, 0]


def _head(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _cover(boxes: Tensor, cells: int) -> Tensor:
    """The share of each cell that lies inside the image's box."""
    edges = torch.arange(cells, device=boxes.device)
    start, stop = boxes[:, :2, None] / CELL, boxes[:, 2:, None] / CELL
    across, down = (stop.minimum(edges + 1) - start.maximum(edges)).clamp(min=0).unbind(1)
    return down[:, :, None] * across[:, None, :]


def _box(cells: Tensor, size: int) -> Tensor:
    """The extent of the rows and columns that hold at least half as much patch as the fullest."""
    cover = cells.sigmoid() * (cells > -1)
    bounds = []
    for profile in (cover.sum(1), cover.sum(2)):
        full = (profile >= profile.amax(1, keepdim=True) / 2).int()
        bounds.append((full.argmax(1), full.shape[1] - full.flip(1).argmax(1)))
    (left, right), (top, bottom) = bounds
    boxes = (CELL * torch.stack([left, top, right, bottom], dim=1)).clamp(max=size)
    return boxes * (cover.sum((1, 2)) >= 0.002 * cover[0].numel())[:, None]
