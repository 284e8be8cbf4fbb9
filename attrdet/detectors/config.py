"""A detector's config.json: all that inference needs beside the weights."""

from pathlib import Path
from typing import Literal

from attrdet.detectors.calibration import Calibration
from attrdet.errors import InputError
from attrdet.recipe import Attribution, Training, slug
from attrdet.store.folder import Folder
from attrdet.store.run import MANIFEST, Manifest, Run, Versioned, read_versioned

FORMAT_VERSION = 1
CONFIG = "config.json"
BUNDLED = Path(__file__).parent / "bundled"


class DetectorConfig(Versioned):
    name: str
    design: Literal["default", "paper"]
    victim: str
    victim_digest: str
    image_size: int
    # The paper's detectors read one attribution, and learn one attack.
    attribution: str | None = None
    attribution_settings: Attribution | None = None
    attack: str | None = None
    architecture: str | None = None
    trained_on: tuple[str, ...] = ()  # The default detector's attacks.
    training: Training | None = None  # What `train` used, which may not be the run's recipe.
    threshold: float = 0.0
    calibration: Calibration | None = None
    fingerprint: str = ""  # Of the settings and the data that it was trained with.
    weights_digest: str = ""
    epoch: int = 0
    validation_accuracy: float = 0.0


def planned_detectors(manifest: Manifest) -> list[DetectorConfig]:
    """The detectors that a run's recipe asks for, as yet untrained."""
    recipe = manifest.recipe
    common = DetectorConfig(
        format_version=FORMAT_VERSION,
        name="default",
        design=recipe.training.detectors,
        victim=recipe.victim,
        victim_digest=manifest.victim_digest,
        image_size=manifest.image_size,
    )
    if common.design == "default":
        return [common.model_copy(update={"trained_on": recipe.attacks})]
    return [
        common.model_copy(
            update={
                "name": f"{slug(attribution)}-{slug(attack)}",
                "attribution": attribution,
                "attribution_settings": recipe.attribution_settings,
                "attack": attack,
                "architecture": recipe.training.architecture,
            }
        )
        for attribution in recipe.attributions
        for attack in recipe.attacks
    ]


def locate(folder: Folder) -> Folder:
    """A run's folder stands for its default detector, or its only one."""
    if folder.exists(CONFIG) or not folder.exists(MANIFEST):
        return folder
    run = Run(folder)
    names = run.detector_names()
    if len(names) > 1 and "default" not in names:
        raise InputError(f"{folder} has several detectors; name one, as {run.detector(names[0])}.")
    return run.detector(names[0] if len(names) == 1 else "default")


def read_config(folder: Folder) -> DetectorConfig:
    if not folder.exists(CONFIG):
        raise InputError(
            f"There is no detector in {folder}; pass --detector RUN/detectors/NAME, "
            "or make one with `attrdet run`."
        )
    return read_versioned(folder, CONFIG, DetectorConfig, FORMAT_VERSION)
