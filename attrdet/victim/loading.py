"""From a victim's name to a frozen fp32 classifier of images in [0, 1]."""

import hashlib
import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attrdet.errors import InputError, gist
from attrdet.recipe import names_code, search_working_folder

IMAGENET_MEAN = (0.485, 0.456, 0.406)
WEIGHTS = "model.safetensors"
SAFE_NAMES: dict[Any, Any] = {
    None: WEIGHTS,
    "pytorch_model.bin": WEIGHTS,
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}


@dataclass(frozen=True)
class Traits:
    """What the rest of attrdet needs to know about a classifier."""

    size: int
    interpolation: str
    mean: tuple[float, ...]
    num_classes: int
    class_names: tuple[str, ...]
    digest: str


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def load_classifier(name: str, size: int | None = None) -> tuple[nn.Module, Traits]:
    return prepare(_from_code(name) if names_code(name) else _from_timm(name), size)


def prepare(model: nn.Module, size: int | None = None) -> tuple[nn.Module, Traits]:
    """Freezes `model`. A timm model gets its normalisation; any other brings its own."""
    config: dict[str, Any] = getattr(model, "pretrained_cfg", {})
    names = getattr(model, "class_names", None) or config.get("label_names") or ()
    size = size or _input_size(model, config)
    if config:
        model = nn.Sequential(Normalise(config["mean"], config["std"]), model)
    model = model.cpu().float().eval().requires_grad_(False)
    try:
        logits = model(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"The victim cannot take a 3×{size}×{size} image ({gist(error)}); "
            "set image_size in the recipe to the size that it expects."
        ) from error
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(
            "The victim must return one tensor of logits, images × classes, for two classes or "
            "more; wrap it in a module that does."
        )
    return model, Traits(
        size=size,
        interpolation=config.get("interpolation", "bilinear"),
        mean=tuple(config.get("mean", IMAGENET_MEAN)),
        num_classes=logits.shape[1],
        class_names=tuple(names),
        digest=_digest(model),
    )


def _input_size(model: nn.Module, config: dict[str, Any]) -> int:
    # torchvision's V2 weights declare the 176 pixels of their training and are used at 224.
    if config.get("test_input_size", (0,))[-1] == 224:
        return 224
    declared = getattr(model, "input_size", None) or config.get("input_size", 224)
    return declared if isinstance(declared, int) else declared[-1]


def _digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]


def _from_code(name: str) -> nn.Module:
    module, _, function = name.partition(":")
    search_working_folder()
    try:
        factory = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The victim {name} cannot be imported ({gist(error)}); "
            "put its module in the working folder or on PYTHONPATH."
        ) from error
    model = factory()
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}; return a torch.nn.Module.")
    return model


def _from_timm(name: str) -> nn.Module:
    import timm

    if "://" in name:  # Not quoted: it may hold keys.
        raise InputError("A victim cannot be a URI; copy its folder to a shared filesystem.")
    if local := Path(name).is_dir():
        if not all(Path(name, file).is_file() for file in ("config.json", WEIGHTS)):
            raise InputError(
                f"{name} is not a model folder; it needs timm's config.json and {WEIGHTS}."
            )
    elif not name.startswith("hf-hub:") and not timm.is_model(name):
        raise InputError(
            f"Unknown victim {name!r}; give a timm name such as resnet50.tv_in1k, hf-hub:REPO, "
            "a model folder or module:function."
        )
    try:
        weights = str(Path(name, WEIGHTS)) if local else _download(name)
        # Left to find the weights itself, timm falls back on pickles, and does as the config says.
        only = {"file": weights, "source": "", "state_dict": None, "custom_load": False}
        source = f"local-dir:{name}" if local else name
        return timm.create_model(source, pretrained=True, pretrained_cfg_overlay=only)
    except InputError:
        raise
    except Exception as error:  # The hub's client, timm and safetensors each have their own.
        raise InputError(
            f"The victim {name} could not be loaded ({gist(error)}); "
            "check its name and tag, and that huggingface.co is reachable."
        ) from error


def _download(name: str) -> str:
    import timm
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    pickled = InputError(
        f"The victim {name} has no {WEIGHTS}, and attrdet loads no pickle; "
        "choose another, or load it yourself in a module:function."
    )
    place, file = name.removeprefix("hf-hub:"), WEIGHTS
    if place == name:
        config: Any = timm.get_pretrained_cfg(name)
        if not config or not config.has_weights:
            raise InputError(f"timm has no weights for the victim {name}; choose another.")
        if not config.hf_hub_id:
            raise pickled
        place, file = (
            config.hf_hub_id,
            SAFE_NAMES.get(config.hf_hub_filename, config.hf_hub_filename),
        )
        if not file.endswith(".safetensors"):
            raise pickled
    repository, _, revision = place.partition("@")
    try:
        return hf_hub_download(repository, file, revision=revision or None)
    except LocalEntryNotFoundError:  # Offline.
        raise
    except EntryNotFoundError:
        raise pickled from None
