"""What `generate` has to do: the photos, checked against what the run already holds."""

import uuid
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from attrdet.console import say
from attrdet.errors import InputError
from attrdet.recipe import Recipe, merge
from attrdet.store import plan as plans
from attrdet.store.folder import Folder
from attrdet.store.labels import read_labels
from attrdet.store.photos import MISSING, Entry, find_photos
from attrdet.store.receipt import Receipt
from attrdet.store.run import ATTEMPTS, FORMAT_VERSION, MANIFEST, Manifest, Run

NO_LABELS = "none"
SAMPLE = 100  # Photos whose labels are compared with the victim's predictions.


@dataclass(frozen=True)
class VictimFacts:
    """What only a worker, which has loaded the victim, can tell."""

    digest: str
    image_size: int
    classes: dict[str, int]
    path: str  # How gradients are computed, in words.


@dataclass(frozen=True)
class Work:
    run: Run
    images: Folder
    recipe: Recipe
    labels: list[str]  # Of all the photos, planned or not: a class's index may depend on them.
    from_folders: bool
    previous: Manifest | None
    receipts: dict[int, Receipt]
    planned: pa.Table
    new: pa.Table
    shard_size: int | None
    gpu: bool = False

    @cached_property
    def plan(self) -> pa.Table:
        size = self.shard_size or plans.default_shard_size(
            len(self.new), self.recipe.selection.max_subject, self.gpu
        )
        return plans.append(self.planned, self.new, size)

    @cached_property
    def pending(self) -> list[int]:
        return [i for i in range(plans.count_shards(self.plan)) if i not in self.receipts]

    @property
    def sample(self) -> list[Entry]:
        """Of the new photos with labels: ten stretches, as Parquet is cheap to read in order."""
        labelled = np.flatnonzero(pc.not_equal(self.new["label"], ""))
        rows = np.concatenate([part[: SAMPLE // 10] for part in np.array_split(labelled, 10)])
        return plans.entries_of(self.new.take(rows))

    def commit(self, facts: VictimFacts) -> None:
        """Writes the plan. Until the victim has accepted the settings, the run is untouched."""
        if self.previous is None:
            self.run.folder.delete("receipts")
            self.run.folder.delete(ATTEMPTS)
        elif facts.digest != self.previous.victim_digest:
            raise InputError("The victim's weights have changed since; choose another --out.")
        elif any(
            facts.classes.get(label) != self.previous.classes.get(label)
            for label in pc.unique(self.planned["label"]).to_pylist()
        ):
            raise InputError("The new folders change the old ones' classes; choose another --out.")
        if self.labels and not facts.classes:
            say(
                f"Names such as {self.labels[0]!r} are no classes of the victim, "
                "so its predictions stand in."
            )
        if self.previous:
            for index in self.run.issued().keys() - self.receipts.keys():
                self.run.reopen(index)
        self.run.write_plan(self.plan)
        self.run.write_manifest(
            Manifest(
                format_version=FORMAT_VERSION,
                recipe=self.recipe,
                data_settings=self.recipe.data_settings(),
                victim_digest=facts.digest,
                image_size=facts.image_size,
                images=str(self.images),
                classes=facts.classes,
                photos=len(self.plan),
                shards=plans.count_shards(self.plan),
                id=self.previous.id if self.previous else uuid.uuid4().hex,
            )
        )


def plan_work(
    images: Folder,
    run: Run,
    recipe: Recipe,
    labels: str | None = None,
    limit: int | None = None,
    shard_size: int | None = None,
) -> Work:
    table = None if labels in (None, NO_LABELS) else read_labels(str(labels))
    previous = _previous(run, images, recipe)
    listing = plans.list_photos(find_photos(images, run.folder), table, own=labels is None)
    planned, receipts = plans.PLAN.empty_table(), {}
    if previous:
        receipts = run.receipts(verify=True)
        unreadable = Receipt.total(receipts.values()).unreadable
        missing = {source for source, why in unreadable.items() if why == MISSING}
        stored = run.read_plan()[: previous.photos]
        planned, mended = plans.mend(stored, listing, unreadable, missing)
        receipts = {index: each for index, each in receipts.items() if index not in mended}
    return Work(
        run=run,
        images=images,
        recipe=recipe,
        labels=[label for label in pc.unique(listing["label"]).to_pylist() if label],
        from_folders=labels is None,
        previous=previous,
        receipts=receipts,
        planned=planned,
        new=plans.unplanned(planned, listing, recipe.seed, limit),
        shard_size=shard_size,
    )


def _previous(run: Run, images: Folder, recipe: Recipe) -> Manifest | None:
    """The run to continue. One that holds no rows has nothing to lose, and starts afresh."""
    if not run.folder.exists(MANIFEST):
        for name in ("data", "receipts", "detectors", "report", "logs", "checkpoints"):
            if run.folder.exists(name):
                raise InputError(f"{run.folder} is no run but holds {name}; choose another --out.")
        return None
    manifest = run.manifest
    if not (run.folder / "data").entries() and not run.detector_names():
        return None
    # A setting that is newer than the run counts as having had its default.
    was = merge(manifest.recipe.data_settings(), manifest.data_settings) | {
        "images": manifest.images
    }
    now = recipe.data_settings() | {"images": str(images)}
    if different := [name for name in now if now[name] != was[name]]:
        raise InputError(
            f"{run.folder} was generated with other settings ({', '.join(different)}); "
            "repeat those, or choose another --out."
        )
    return manifest
