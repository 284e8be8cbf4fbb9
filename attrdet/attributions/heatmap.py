"""The paper's blue heat map."""

import torch
from torch import Tensor

KEPT_MASS = 0.98
FULL_BLUE = 0.25


def normalise(attributions: Tensor) -> Tensor:
    """N×H×W in [0, 1]: |channel sum| over the value where its sorted mass reaches 98% (Captum)."""
    magnitudes = attributions.sum(1).abs().nan_to_num(0, 0)
    ordered = magnitudes.flatten(1).sort().values
    mass = ordered.cumsum(1, dtype=torch.float64)
    scale = ordered.gather(1, torch.searchsorted(mass, KEPT_MASS * mass[:, -1:]))
    return (magnitudes / scale.clamp(min=torch.finfo(scale.dtype).tiny)[..., None]).clamp(max=1)


def render(attributions: Tensor) -> Tensor:
    """N×3×H×W, uint8: white at zero, rising linearly to pure blue."""
    white = (255 - 255 * (normalise(attributions) / FULL_BLUE).clamp(max=1)).round().byte()
    return torch.stack([white, white, torch.full_like(white, 255)], dim=1)
