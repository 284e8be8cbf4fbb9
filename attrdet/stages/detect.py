"""Verdicts on new images: the Python API, and what `attrdet detect` prints."""

import copy
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from attrdet.attributions import heatmaps
from attrdet.console import say
from attrdet.detectors import trained
from attrdet.detectors.calibration import Calibration, tolerant_threshold
from attrdet.detectors.config import BUNDLED, locate
from attrdet.detectors.harmless import change_harmlessly
from attrdet.detectors.repair import repaired_class
from attrdet.errors import InputError
from attrdet.recipe import Attribution, Recipe, Training, trusted_victim
from attrdet.report.explanation import explanation
from attrdet.seeds import derive
from attrdet.stages.batching import batched, chunk_size, stack
from attrdet.stages.sources import Images, Source, sources_of
from attrdet.store.folder import Folder
from attrdet.store.images import Photo, UnreadableImage, read_photo, to_image
from attrdet.store.names import public
from attrdet.victim import Victim
from attrdet.victim.hardware import default_device
from attrdet.victim.loading import load_classifier, prepare

T = TypeVar("T")
Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Verdict:
    path: str | None
    attacked: bool
    score: float  # The log-odds of an attack.
    predicted_class: int
    box: Box | None  # A patch's (x0, y0, x1, y1), in the image's own pixels.
    repaired_class: int | None = None

    def __str__(self) -> str:
        facts = [f"score {self.score:.2f}", f"class {self.predicted_class}"]
        if self.box:
            facts.append(f"patch at {list(self.box)}")
        if self.attacked and self.repaired_class is not None:
            facts.append(f"class {self.repaired_class} after repair")
        return f"{'ATTACKED' if self.attacked else 'benign'} ({', '.join(facts)})"


@dataclass(frozen=True)
class Failure:
    path: str | None
    error: str

    def __str__(self) -> str:
        return f"unreadable ({self.error})"


class Detector:
    """A trained detector with its victim. Call it on images."""

    def __init__(
        self,
        folder: str | os.PathLike[str] | Folder = BUNDLED,
        victim: str | nn.Module | None = None,
        precision: str = "auto",
        device: str | torch.device | None = None,
    ) -> None:
        """`folder` is a detector's or a run's; by default, the one for resnet50.tv_in1k.

        `victim` is the detector's own classifier. It must be given if that is Python code.
        """
        self.device = torch.device(device) if device else default_device()
        self.folder = locate(folder if isinstance(folder, Folder) else Folder.at(folder))
        bits = Recipe.parse({"precision": precision}).precision
        self._trained = trained.Trained(self.folder, self.device, bits)
        self.config = config = self._trained.config
        self.design = self._trained.design
        if isinstance(victim, nn.Module):
            loaded = prepare(copy.deepcopy(victim), config.image_size)
        else:
            loaded = load_classifier(trusted_victim(config.victim, victim), config.image_size)
        self.victim = Victim(*loaded, bits, self.device).expect(config.victim_digest)
        _ = self.victim.network  # Tuned now, so that the first verdict is fast too.

    def __call__(self, images: Images, repair: bool = False) -> list[Verdict]:
        """A verdict for each path, PIL image, or row of an N×3×H×W tensor (uint8, or in [0, 1])."""
        return [_unless_failed(result) for result in self.stream(images, repair)]

    def stream(self, images: Images, repair: bool = False) -> Iterator[Verdict | Failure]:
        """The same, in order and as they come; an unreadable file does not stop the others."""
        for loaded in self._batches(images):
            photos = [each for each in loaded if not isinstance(each, Failure)]
            with self._own_modes():
                verdicts = iter(self._judge(photos, repair) if photos else ())
            for each in loaded:
                yield each if isinstance(each, Failure) else next(verdicts)

    def explain(self, image: Source | Tensor, verdict: Verdict | None = None) -> Image.Image:
        """A picture of the image beside its attribution, with the patch's box."""
        if len(sources := list(sources_of(image))) != 1:
            raise InputError(f"explain takes one image, not {len(sources)}; call it for each.")
        _, photo = _unless_failed(self._read(sources[0]))
        verdict, method = verdict or self(image)[0], self.config.attribution or "detail"
        with self._own_modes():
            maps = heatmaps(
                self.victim,
                [method],
                self.config.attribution_settings or Attribution(),
                stack([photo.pixels], self.device),
                torch.tensor([verdict.predicted_class], device=self.device),
            )
        return explanation(photo, maps[method][0].cpu().numpy(), verdict.box, str(verdict))

    def calibrate(self, benign: Images, false_alarms: float = 0.005) -> Calibration:
        """Moves the threshold to suit `benign` photos that the detector was not trained on."""
        rate = Training.parse({"false_alarms": false_alarms}).false_alarms
        clean: list[float] = []
        changed: list[float] = []
        for loaded in self._batches(benign):
            for failure in (each for each in loaded if isinstance(each, Failure)):
                say(f"Left out {failure.path or 'an image'}, which is {failure}.")
            photos = [each[1] for each in loaded if not isinstance(each, Failure)]
            clean += [verdict.score for verdict in self(to_image(p.pixels) for p in photos)]
            copies = (
                to_image(change_harmlessly(photo.pixels, derive(photo.digest), copy))
                for photo in photos
                for copy in range(self.design.harmless_copies)
            )
            changed += [verdict.score for verdict in self(copies)]
        if not clean:
            raise InputError("There is no photo to calibrate on; pass some benign ones.")
        self.config.calibration = calibration = Calibration.on(clean, rate)
        # Too few photos can show that a threshold is too low, but not that it is too high.
        floor = self.config.threshold if calibration.supported > rate else -math.inf
        self.config.threshold = max(floor, tolerant_threshold(clean, changed, rate))
        return calibration

    def save(self, folder: str | os.PathLike[str]) -> None:
        self._trained.save(Folder.at(folder))

    def _batches(self, images: Images) -> Iterator[list[tuple[str | None, Photo] | Failure]]:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for sources in batched(sources_of(images), chunk_size(self.device)):
                yield list(threads.map(self._read, sources))

    def _read(self, source: Source) -> tuple[str | None, Photo] | Failure:
        file = source if isinstance(source, Image.Image) else os.fspath(source)
        path, traits = public(file) if isinstance(file, str) else None, self.victim.traits
        try:
            return path, read_photo(file, traits.size, traits.interpolation)
        except UnreadableImage as error:
            return Failure(path, str(error))

    @contextmanager
    def _own_modes(self) -> Iterator[None]:
        """A caller's autocast would round away the detail that the detector looks at."""
        plain = torch.autocast(self.device.type, enabled=False)
        with plain, torch.inference_mode(False), torch.no_grad():
            yield

    def _judge(self, photos: list[tuple[str | None, Photo]], repair: bool) -> list[Verdict]:
        victim, detector = self.victim, self._trained
        pixels = stack((photo.pixels for _, photo in photos), victim.device)
        found = detector.examine(lambda: victim, detector.design.pictures(victim, pixels))
        classes = victim.predict(pixels, found.classes)
        boxes = [[]] * len(photos) if found.boxes is None else found.boxes.tolist()
        verdicts = []
        for (path, photo), score, predicted, box in zip(
            photos, found.scores.tolist(), classes.tolist(), boxes, strict=True
        ):
            attacked = not score <= self.config.threshold  # So that NaN is flagged.
            patch, repaired = box if attacked and any(box) else None, None
            if repair:
                repaired = repaired_class(victim, photo.pixels, patch) if attacked else predicted
            own_box = _rescale(patch, photo) if patch else None
            verdicts.append(Verdict(path, attacked, score, predicted, own_box, repaired))
        return verdicts


def _unless_failed(result: T | Failure) -> T:
    if isinstance(result, Failure):
        raise InputError(f"{result.path or 'An image'} is {result}; leave it out.")
    return result


def _rescale(box: list[int], photo: Photo) -> Box:
    across, down = (side / photo.pixels.shape[-1] for side in photo.size)
    x0, y0, x1, y1 = box
    return (
        math.floor(x0 * across),
        math.floor(y0 * down),
        min(math.ceil(x1 * across), photo.size[0]),
        min(math.ceil(y1 * down), photo.size[1]),
    )
