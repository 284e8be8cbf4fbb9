"""Verdicts on new images: the Python API, and what `attrdet detect` prints."""

import copy
import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor, nn

from attrdet.detectors.config import CONFIG
from attrdet.detectors.trained import Trained
from attrdet.errors import InputError
from attrdet.recipe import Precision, trusted_victim
from attrdet.stages.batching import batched, stack
from attrdet.store.folder import Folder
from attrdet.store.images import Photo, UnreadableImage, read_photo, to_image
from attrdet.store.run import MANIFEST, Run
from attrdet.victim import Victim
from attrdet.victim.hardware import default_device
from attrdet.victim.loading import load_classifier, prepare

Source = str | os.PathLike[str] | Image.Image


@dataclass(frozen=True)
class Verdict:
    path: str | None
    attacked: bool
    score: float  # The log-odds of an attack.
    predicted_class: int
    box: tuple[int, int, int, int] | None  # A patch's (x0, y0, x1, y1), in the image's own pixels.


@dataclass(frozen=True)
class Failure:
    path: str | None
    error: str


class Detector:
    """A trained detector with its victim. Call it on images."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        victim: str | nn.Module | None = None,
        precision: Precision = "auto",
        device: str | torch.device | None = None,
    ) -> None:
        """`folder` is a detector's, or that of a run with one detector.

        `victim` is the detector's own classifier. It must be given if that is Python code.
        """
        device = torch.device(device) if device else default_device()
        self._trained = Trained(_locate(Folder.at(folder)), device, precision)
        self.config = config = self._trained.config
        if isinstance(victim, nn.Module):
            loaded = prepare(copy.deepcopy(victim), config.image_size)
        else:
            loaded = load_classifier(trusted_victim(config.victim, victim), config.image_size)
        self._victim = Victim(*loaded, precision, device).expect(config.victim_digest)
        _ = self._victim.fp32_network  # Tuned now, so that the first verdict is fast too.

    def __call__(self, images: Source | Iterable[Source] | Tensor) -> list[Verdict]:
        """A verdict for each path, PIL image, or row of an N×3×H×W tensor (uint8, or in [0, 1])."""
        verdicts = []
        for result in self.stream(images):
            if isinstance(result, Failure):
                raise InputError(f"{result.path or 'An image'} cannot be read: {result.error}.")
            verdicts.append(result)
        return verdicts

    def stream(self, images: Source | Iterable[Source] | Tensor) -> Iterator[Verdict | Failure]:
        """The same, in order and as they come; an unreadable file does not stop the others."""
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for sources in batched(_sources(images), min(32, self._victim.batch_size)):
                loaded = list(threads.map(self._read, sources))
                photos = [each for each in loaded if not isinstance(each, Failure)]
                verdicts = iter(self._judge(photos) if photos else ())
                for each in loaded:
                    yield each if isinstance(each, Failure) else next(verdicts)

    def _read(self, source: Source) -> tuple[str | None, Photo] | Failure:
        file = source if isinstance(source, Image.Image) else os.fspath(source)
        path, traits = file if isinstance(file, str) else None, self._victim.traits
        try:
            return path, read_photo(file, traits.size, traits.interpolation)
        except UnreadableImage as error:
            return Failure(path, str(error))

    @torch.inference_mode(False)
    @torch.no_grad()
    def _judge(self, photos: list[tuple[str | None, Photo]]) -> list[Verdict]:
        victim, detector = self._victim, self._trained
        pixels = stack((photo.pixels for _, photo in photos), victim.device)
        classes = victim.predict(pixels)
        found = detector.examine(lambda: victim, detector.design.pictures(victim, pixels, classes))
        boxes = [None] * len(photos) if found.boxes is None else found.boxes.tolist()
        verdicts = []
        for (path, photo), score, predicted, box in zip(
            photos, found.scores.tolist(), classes.tolist(), boxes, strict=True
        ):
            attacked = score > self.config.threshold
            own = _rescale(box, photo) if attacked and box and any(box) else None
            verdicts.append(Verdict(path, attacked, score, predicted, own))
        return verdicts


def _locate(folder: Folder) -> Folder:
    if folder.exists(CONFIG) or not folder.exists(MANIFEST):
        return folder
    names = Run(folder).detector_names()
    if len(names) > 1 and "default" not in names:
        raise InputError(
            f"{folder} has several detectors; name one, as {folder}/detectors/{names[0]}."
        )
    return Run(folder).detector(names[0] if len(names) == 1 else "default")


def _sources(images: Source | Iterable[Source] | Tensor) -> Iterable[Source]:
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    if not isinstance(images, Tensor):
        return images
    batch = (images[None] if images.ndim == 3 else images).detach().cpu()
    if batch.ndim != 4 or batch.shape[1] != 3:
        raise InputError(f"The tensor's shape is {tuple(images.shape)}; pass N×3×H×W.")
    if batch.dtype != torch.uint8:
        if not batch.is_floating_point() or not ((batch > -1e-4) & (batch < 1 + 1e-4)).all():
            raise InputError("The tensor is neither uint8 nor in [0, 1]; pass it unnormalised.")
        batch = (batch.float() * 255).round().byte()
    return map(to_image, batch.numpy())


def _rescale(box: list[int], photo: Photo) -> tuple[int, int, int, int]:
    across, down = (side / photo.pixels.shape[-1] for side in photo.size)
    x0, y0, x1, y1 = box
    return (
        math.floor(x0 * across),
        math.floor(y0 * down),
        min(math.ceil(x1 * across), photo.size[0]),
        min(math.ceil(y1 * down), photo.size[1]),
    )
