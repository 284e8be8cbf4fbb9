"""Which stress trials a detector faces, and which of them a run holds already."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from attrdet.detectors.config import DetectorConfig
from attrdet.errors import InputError
from attrdet.recipe import fingerprint
from attrdet.report.stress import STRESS, Alarms, Stress, Trial
from attrdet.store.receipt import Receipt
from attrdet.store.run import Run

PHOTOS = 50
UNSEEN = (
    *("lavan-3", "lavan-2", "lavan-1", "pgd-linf", "pgd-l2"),
    *(f"torchattacks:{name}" for name in ("APGD", "CW", "MIFGSM", "DIFGSM", "TIFGSM")),
)
SWEEP = (0.5, 1, 2, 4, 8, 16)
UNBOUNDED = 255
PATCH = "adaptive-patch"
SURROGATE = (
    "exact through the denoiser, the victim and the detector. The attribution's own "
    "derivative, which is zero between a ReLU's kinks, is a central difference over half a grey "
    "level, and rounding counts as the identity."
)


@dataclass(frozen=True)
class Strain:
    """One task: an attack on the first `photos` test photos, or the harmless changes."""

    kind: Literal["adaptive", "unseen", "sweep", "harmless"]
    attack: str = ""
    eps: float | None = None  # In levels of 255.
    photos: int = PHOTOS
    shards: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"the {self.kind} trial {self.attack}".strip()


class Found(BaseModel):
    trials: list[Trial] = []
    alarms: list[Alarms] = []


class StressTest:
    def __init__(
        self, run: Run, detectors: list[DetectorConfig], receipts: dict[int, Receipt], photos: int
    ) -> None:
        config = next((each for each in detectors if each.name == "default"), None)
        if config is None or config.calibration is None:
            raise InputError("--stress is for the default detector, and this run has none.")
        self.run, self.config, self.strict = run, config, config.calibration.strict_threshold
        where = (photos, tuple(i for i, receipt in receipts.items() if receipt.splits["test"]))
        self.strains = [  # The longest first.
            Strain("adaptive", PATCH, None, *where),
            *(Strain("adaptive", "orthogonal-pgd", eps, *where) for eps in (2, 8, UNBOUNDED)),
            *(Strain("unseen", a, None, *where) for a in UNSEEN if a not in config.trained_on),
            *(Strain("sweep", "pgd", eps, *where) for eps in SWEEP),
            Strain("harmless", "", None, *where),
        ]

    def pending(self) -> list[Strain]:
        return [
            strain
            for strain in self.strains
            if not self.run.folder.exists(self._file(strain))
            or any(trial.skipped for trial in self._found(strain).trials)
        ]

    def record(self, strain: Strain, found: Found) -> None:
        self.run.folder.write(self._file(strain), found.model_dump_json().encode())

    def publish(self) -> None:
        def trials(kind: str) -> list[Trial]:
            return [t for s in self.strains if s.kind == kind for t in self._found(s).trials]

        stress = Stress(
            detector=self.config.name,
            weights_digest=self.config.weights_digest,
            threshold=self.config.threshold,
            strict_threshold=self.strict,
            surrogate=SURROGATE,
            unseen=trials("unseen"),
            sweep=trials("sweep"),
            adaptive=trials("adaptive"),
            harmless=self._found(self.strains[-1]).alarms,
        )
        self.run.folder.write(STRESS, stress.model_dump_json(indent=2).encode())

    def _found(self, strain: Strain) -> Found:
        return Found.model_validate_json(self.run.folder.read(self._file(strain)))

    def _file(self, strain: Strain) -> str:
        judged_by = (self.config.weights_digest, self.config.threshold, self.strict)
        return f"stress/{fingerprint(repr(strain), self.run.manifest.id, judged_by)}.json"
