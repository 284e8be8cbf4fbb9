"""What `generate` has to do: the photos, checked against what the run already holds."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from attrdet.console import say
from attrdet.errors import InputError
from attrdet.recipe import Recipe
from attrdet.store import plan as plans
from attrdet.store.folder import Folder
from attrdet.store.labels import read_labels
from attrdet.store.run import FORMAT_VERSION, MANIFEST, Manifest, Run

NO_LABELS = "none"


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
    plan: pa.Table
    from_folders: bool
    previous: Manifest | None
    pending: list[int]
    finished_photos: int

    def labels(self) -> list[str]:
        return [label for label in pc.unique(self.plan["label"]).to_pylist() if label]

    def commit(self, facts: VictimFacts) -> None:
        """Writes the plan. Until the victim has accepted the settings, the run is untouched."""
        if self.previous is None:
            self.run.folder.delete("receipts")
        elif facts.digest != self.previous.victim_digest:
            raise InputError("The victim's weights have changed since; choose another --out.")
        elif any(
            facts.classes.get(label) != self.previous.classes.get(label)
            for label in pc.unique(self.plan["label"][: self.previous.photos]).to_pylist()
        ):
            raise InputError("The new folders change the old ones' classes; choose another --out.")
        if self.labels() and not facts.classes:
            say("The folders' names are no classes of the victim, so its predictions stand in.")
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
    if not images.is_folder():
        raise InputError(f"{images} is not a folder; give the folder that holds your photos.")
    table = None if labels in (None, NO_LABELS) else read_labels(str(labels))
    listing = plans.list_photos(images.walk(), table, use_folders=labels is None)
    previous = _previous(run, images, recipe)
    plan = run.read_plan()[: previous.photos] if previous else plans.PLAN.empty_table()
    plan = plans.extend(plan, listing, recipe, limit, shard_size)
    receipts = run.receipts() if previous else {}
    pending = [index for index in range(plans.count_shards(plan)) if index not in receipts]
    finished = sum(receipt.photos for receipt in receipts.values())
    return Work(run, images, recipe, plan, labels is None, previous, pending, finished)


def _previous(run: Run, images: Folder, recipe: Recipe) -> Manifest | None:
    """The run to continue. One that holds no rows has nothing to lose, and starts afresh."""
    if run.folder.exists() and not run.folder.is_folder():
        raise InputError(f"{run.folder} is a file; give --out a folder.")
    if not run.folder.exists(MANIFEST):
        for name in ("data", "receipts", "detectors", "report", "logs", "checkpoints"):
            if run.folder.exists(name):
                raise InputError(f"{run.folder} is no run but holds {name}; choose another --out.")
        return None
    was = run.manifest.data_settings | {"images": run.manifest.images}
    now = recipe.data_settings() | {"images": str(images)}
    different = [name for name in now if now[name] != was.get(name)]
    if not (run.folder / "data").entries() and (different or len(run.receipts()) == 0):
        return None
    if different:
        raise InputError(
            f"{run.folder} was generated with other settings ({', '.join(different)}); "
            "repeat those, or choose another --out."
        )
    return run.manifest
