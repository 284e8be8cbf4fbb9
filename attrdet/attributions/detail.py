"""An image's finest detail, in brightness and two colour differences.

Cameras and codecs leave little fine detail in colour, while a classifier's gradient has as much
there as in brightness. So that is where an attack shows first.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

LEVEL = 1 / 255
OPPONENT = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))  # Orthonormal.


def blur(images: Tensor, times: int = 1) -> Tensor:
    """The 3×3 binomial filter."""
    x = F.pad(images, (times,) * 4, mode="replicate")
    for _ in range(times):
        x = (x[..., :-2] + x[..., 2:]).add_(x[..., 1:-1], alpha=2)
        x = (x[..., :-2, :] + x[..., 2:, :]).add_(x[..., 1:-1, :], alpha=2)
    return x.div_(16**times)


def high_pass(images: Tensor) -> Tensor:
    return images - blur(images)


def to_opponent(images: Tensor) -> Tensor:
    return _mix(OPPONENT, images)


def denoise(images: Tensor) -> Tensor:
    """Without its fine colour, and without the brightness detail that is too faint for an edge."""
    bright, colour = to_opponent(images).split([1, 2], dim=1)
    detail = high_pass(bright)
    faint = detail / (1 + blur(detail.square()) / (4 * LEVEL) ** 2)
    return images - _mix(OPPONENT.T, torch.cat([faint, colour - blur(colour, 4)], dim=1))


def unexplained(detail: Tensor) -> Tensor:
    """Colour detail less what the brightness detail around it predicts, as it does at an edge."""
    bright, colour = detail.split([1, 2], dim=1)
    slope = blur(colour * bright, 3) / (blur(bright.square(), 3) + LEVEL**2)
    return torch.cat([bright, colour - slope * bright], dim=1)


def _mix(matrix: Tensor, images: Tensor) -> Tensor:
    """Not a matrix product, which a host program may have told torch to do in fewer bits."""
    weights, channels = matrix.to(images.device)[:, :, None, None].unbind(1), images.split(1, 1)
    mixed = channels[0] * weights[0]
    return mixed.addcmul_(channels[1], weights[1]).addcmul_(channels[2], weights[2])
