"""Verdicts on new images: the Python API, and what `attrdet detect` prints."""

import copy
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from attrdet.attributions import heatmaps
from attrdet.detectors import trained
from attrdet.detectors.calibration import Calibration, threshold_for
from attrdet.detectors.config import BUNDLED, locate
from attrdet.detectors.repair import repaired_class
from attrdet.errors import InputError
from attrdet.recipe import Attribution, Recipe, Training, trusted_victim
from attrdet.report.explanation import explanation
from attrdet.stages.batching import batched, chunk_size, stack
from attrdet.stages.sources import Images, Source, sources_of
from attrdet.store.folder import Folder
from attrdet.store.images import Photo, UnreadableImage, read_photo
from attrdet.victim import Victim, to_unit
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
        _ = self.victim.fp32_network  # Tuned now, so that the first verdict is fast too.

    def __call__(self, images: Images, repair: bool = False) -> list[Verdict]:
        """A verdict for each path, PIL image, or row of an N×3×H×W tensor (uint8, or in [0, 1])."""
        return [_unless_failed(result) for result in self.stream(images, repair)]

    def stream(self, images: Images, repair: bool = False) -> Iterator[Verdict | Failure]:
        """The same, in order and as they come; an unreadable file does not stop the others."""
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            for sources in batched(sources_of(images), chunk_size(self.device)):
                loaded = list(threads.map(self._read, sources))
                photos = [each for each in loaded if not isinstance(each, Failure)]
                verdicts = iter(self._judge(photos, repair) if photos else ())
                for each in loaded:
                    yield each if isinstance(each, Failure) else next(verdicts)

    def explain(self, image: Source, verdict: Verdict | None = None) -> Image.Image:
        """A picture of the image beside its attribution, with the patch's box."""
        _, photo = _unless_failed(self._read(image))
        verdict, method = verdict or self(image)[0], self.config.attribution or "detail"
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
        if not (scores := [verdict.score for verdict in self(benign)]):
            raise InputError("There is no photo to calibrate on; pass some benign ones.")
        self.config.threshold = threshold_for(scores, rate)
        self.config.calibration = Calibration.on(scores, rate)
        return self.config.calibration

    def save(self, folder: str | os.PathLike[str]) -> None:
        self._trained.save(Folder.at(folder))

    def _read(self, source: Source) -> tuple[str | None, Photo] | Failure:
        file = source if isinstance(source, Image.Image) else os.fspath(source)
        path, traits = file if isinstance(file, str) else None, self.victim.traits
        try:
            return path, read_photo(file, traits.size, traits.interpolation)
        except UnreadableImage as error:
            return Failure(path, str(error))

    @torch.inference_mode(False)
    @torch.no_grad()
    def _judge(self, photos: list[tuple[str | None, Photo]], repair: bool) -> list[Verdict]:
        victim, detector = self.victim, self._trained
        pixels = stack((photo.pixels for _, photo in photos), victim.device)
        classes = victim.predict(pixels)
        found = detector.examine(lambda: victim, detector.design.pictures(victim, pixels, classes))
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


class Guarded(nn.Module):
    """A classifier that returns its logits together with a verdict on each image."""

    def __init__(self, classifier: nn.Module, detector: str | os.PathLike[str] = BUNDLED) -> None:
        super().__init__()
        device = next((parameter.device for parameter in classifier.parameters()), None)
        self.detector = Detector(detector, classifier, device=device)

    def forward(self, images: Tensor) -> tuple[Tensor, list[Verdict]]:
        """`images` are N×3×H×W at the classifier's input size, unnormalised."""
        victim, verdicts = self.detector.victim, self.detector(images)
        if images.shape[1:] != (3, victim.traits.size, victim.traits.size):
            raise InputError(f"Pass a batch at the classifier's size, {victim.traits.size} pixels.")
        images = to_unit(images) if images.dtype == torch.uint8 else images.float()
        return victim.fp32_network(images.to(victim.device)), verdicts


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
