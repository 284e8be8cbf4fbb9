"""The photos and victims that the benchmarks use."""

import shutil
from pathlib import Path

import numpy as np
import skimage.data
import timm
import torch
from PIL import Image
from torch import nn

from attrdet.store.images import is_image_name

RANDOM_RESNET101 = "scripts.benchmark.subjects:random_resnet101"


def random_resnet101() -> nn.Module:
    """Takes as long as the trained one, and needs no download."""
    torch.manual_seed(0)
    model = timm.create_model("resnet101", zero_init_last=False)
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d) and name.endswith("bn3"):
            nn.init.constant_(
                module.weight, 0.2
            )  # Keeps the activations at a trained model's size.
    return model


def gather_photos(source: Path | None, count: int, folder: Path) -> list[Path]:
    """Copies the first photos below `source`, or cuts some from scikit-image's samples."""
    folder.mkdir()
    if source:
        found = sorted(path for path in source.rglob("*") if is_image_name(path.name))[:count]
        for index, path in enumerate(found):
            shutil.copyfile(path, folder / f"{index:05d}{path.suffix}")
    else:
        random = np.random.default_rng(0)
        samples = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee()]
        for index in range(count):
            sample = samples[index % len(samples)]
            top, left = (random.integers(side - 224) for side in sample.shape[:2])
            crop = sample[top : top + 224, left : left + 224]
            Image.fromarray(crop).save(folder / f"{index:05d}.png")
    return sorted(folder.iterdir())


def linear() -> nn.Module:
    """Costs nothing to attack, for benchmarks that only need heat maps."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 224 * 224, 10))
