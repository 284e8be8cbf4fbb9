"""A classifier with its detector in front."""

import os

import torch
from torch import Tensor, nn

from attrdet.attacks.norms import to_pixels
from attrdet.detectors.config import BUNDLED
from attrdet.errors import InputError
from attrdet.stages.detect import Detector, Verdict
from attrdet.victim import to_unit


class Guarded(nn.Module):
    """A classifier that returns its logits together with a verdict on each image."""

    def __init__(self, classifier: nn.Module, detector: str | os.PathLike[str] = BUNDLED) -> None:
        super().__init__()
        device = next((parameter.device for parameter in classifier.parameters()), None)
        self.detector = Detector(detector, classifier, device=device)

    def forward(self, images: Tensor) -> tuple[Tensor, list[Verdict]]:
        """`images` are N×3×H×W at the classifier's input size, unnormalised."""
        victim = self.detector.victim
        size = victim.traits.size
        if not isinstance(images, Tensor) or images.shape[1:] != (3, size, size):
            raise InputError(f"Pass a tensor of N×3×{size}×{size}, the classifier's size.")
        verdicts = self.detector(images)
        if images.dtype == torch.uint8:
            judged = to_unit(images)
        else:  # The verdict is on 8 bits, so an attack below one level must not reach the logits.
            images = images.float()
            judged = to_unit(to_pixels(images.detach())) + (images - images.detach())
        return victim.fp32_network(judged.to(victim.device)).to(images.device), verdicts
