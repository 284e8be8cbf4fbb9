"""BagNet-33 (Brendel and Bethge), with the names that its published weights use."""

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from attrdet.errors import InputError, gist
from attrdet.victim.loading import IMAGENET_MEAN, Normalise

FIELD, STRIDE = 33, 8


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, first: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, width), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3 if first else 1, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, 4 * width), nn.BatchNorm2d(4 * width)
        self.downsample = nn.Sequential()
        if first:
            self.downsample.extend([_conv(inputs, 4 * width, 1, stride), nn.BatchNorm2d(4 * width)])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        y = self.bn3(self.conv3(y))
        return (y + self.downsample(x)[..., : y.shape[2], : y.shape[3]]).relu()


class BagNet(nn.Module):
    """From normalised images to logits for each cell, N×H×W×classes."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv1, self.conv2, self.bn1 = _conv(3, 64), _conv(64, 64, 3), nn.BatchNorm2d(64)
        self.layer1 = _layer(64, 64, blocks=3, stride=2)
        self.layer2 = _layer(256, 128, blocks=4, stride=2)
        self.layer3 = _layer(512, 256, blocks=6, stride=2)
        self.layer4 = _layer(1024, 512, blocks=3, stride=1)
        self.fc = nn.Linear(2048, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv2(self.conv1(x))).relu()
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.permute(0, 2, 3, 1))


def load_bagnet(weights: bytes, classes: int, device: torch.device) -> nn.Module:
    """It takes images in [0, 1]."""
    model = BagNet(classes)
    try:
        model.load_state_dict(safetensors.torch.load(weights))
    except (SafetensorError, RuntimeError) as error:
        raise InputError(
            f"The file is not a BagNet-33 for the victim's {classes} classes ({gist(error)}); "
            "save its state dict with safetensors."
        ) from error
    normalise = Normalise(IMAGENET_MEAN, (0.229, 0.224, 0.225))
    return nn.Sequential(normalise, model).to(device).eval().requires_grad_(False)


def _conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, bias=False)


def _layer(inputs: int, width: int, blocks: int, stride: int) -> nn.Sequential:
    rest = (Bottleneck(4 * width, width, 1, first=False) for _ in range(blocks - 1))
    return nn.Sequential(Bottleneck(inputs, width, stride, first=True), *rest)
