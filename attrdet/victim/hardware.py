"""What the device at hand can do."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from attrdet.recipe import Precision


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def dtypes(device: torch.device, precision: Precision) -> list[torch.dtype]:
    """The number formats that are fast on `device`, best first and fp32 last."""
    if precision == "fp32":
        return [torch.float32]
    if device.type == "cuda":
        native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        # fp16 keeps three more bits than bf16, which heat maps can use.
        return [torch.float16, *[torch.bfloat16] * native_bf16, torch.float32]
    return [*[torch.bfloat16] * torch.cpu._is_avx512_bf16_supported(), torch.float32]


def batch_size(device: torch.device, size: int) -> int:
    """A first guess at the images per gradient pass; running out of memory halves it."""
    scale = (224 / size) ** 2
    if device.type != "cuda":
        return max(1, min(64, round(8 * scale)))
    free, _ = torch.cuda.mem_get_info(device)
    per_image = 150 * 2**20 / scale  # ResNet101's fp32 activations, with room to spare.
    return max(1, min(256, int(free / per_image)))


def mixed_precision(device: torch.device, precision: Precision) -> torch.autocast:
    """For the detectors' own networks: bf16, which needs no loss scaling, or else fp32."""
    return torch.autocast(device.type, torch.bfloat16, torch.bfloat16 in dtypes(device, precision))


@contextmanager
def true_fp32() -> Iterator[None]:
    """cuDNN would otherwise round fp32 convolutions to TF32."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
