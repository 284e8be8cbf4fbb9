import pytest
import torch
from torch import nn

from attrdet.victim.kernels import FusedConv, Kernel


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("size", [(17, 20), (16, 15)])
@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (3, {"kernel_size": 7, "stride": 2, "padding": 3}),
        (3, {"kernel_size": 4, "stride": 4}),
        (3, {"kernel_size": (3, 2), "stride": (2, 3), "padding": 1}),
        (16, {"kernel_size": 3, "padding": 1}),
        (16, {"kernel_size": (1, 5), "padding": (0, 2), "bias": False}),
        (16, {"kernel_size": 3, "stride": 2, "padding": 1}),
        (16, {"kernel_size": 1, "stride": 2}),
        (16, {"kernel_size": 3, "padding": 2, "dilation": 2, "groups": 4}),
    ],
)
def test_matches_autograd(channels, options, size, portable):
    torch.manual_seed(0)
    conv = nn.Conv2d(channels, 8, **options)
    fused = FusedConv(conv, True, torch.float32)
    if portable:  # The one that a GPU uses.
        fused.kernel = Kernel(conv, torch.float32)
    x = torch.randn(2, channels, *size, requires_grad=True)
    shortcut = torch.randn_like(conv(x), requires_grad=True)
    seed = torch.randn_like(shortcut)
    ours, theirs = fused(x, shortcut), (conv(x) + shortcut).relu()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, shortcut), seed) for y in (ours, theirs))
    )
