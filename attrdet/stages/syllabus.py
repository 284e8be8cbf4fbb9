"""What `train` has to do: the detectors that are missing or out of date."""

from collections.abc import Iterator
from dataclasses import dataclass

from attrdet.console import say
from attrdet.detectors.config import CONFIG, DetectorConfig, planned_detectors, read_config
from attrdet.errors import InputError
from attrdet.recipe import SPLITS, Recipe, Split, fingerprint, trusted_victim
from attrdet.store.receipt import Receipt
from attrdet.store.run import Run
from attrdet.store.shards import Row, read_rows

SHARE = 8  # The fewest examples of a full batch that a rank gets.


@dataclass(frozen=True)
class Syllabus:
    run: Run
    recipe: Recipe
    victim: str | None  # None where no detector needs it.
    shards: list[int]
    detectors: list[DetectorConfig]
    most_ranks: int  # So that batch norm sees enough examples on each.

    def rows(self, split: Split, attack: str | None, picture: str | None) -> Iterator[Row]:
        for index in self.shards:
            with self.run.open_shard(index) as file:
                yield from read_rows(file, split, attack, picture)


def plan_training(run: Run, recipe: Recipe, victim: str | None = None) -> Syllabus:
    """`recipe` is the run's own, with any changes to its training settings."""
    receipts = run.complete_receipts()
    sizes = {index: receipt.size for index, receipt in receipts.items() if receipt.size}
    settings = recipe.training.model_dump(exclude={"checkpoint_seconds"})
    fooled = Receipt.total(receipts.values()).fooled

    detectors, lacks, examples = [], [], [recipe.training.batch_size]
    planned = planned_detectors(run.manifest.model_copy(update={"recipe": recipe}))
    for config in planned:
        attacks = [config.attack] if config.attack else recipe.attacks
        counts = {split: sum(fooled[split][attack] for attack in attacks) for split in SPLITS[:2]}
        if empty := [split for split, n in counts.items() if not n]:
            lacks.append(f"{config.name} has no attacked photo in the {empty[0]} split")
            continue
        config.fingerprint = fingerprint(config.model_dump(), settings, list(sizes.items()))
        config.training = recipe.training
        folder = run.detector(config.name)
        if not folder.exists(CONFIG) or read_config(folder).fingerprint != config.fingerprint:
            detectors.append(config)
            examples.append(counts["train"] + 1)
    if len(lacks) == len(planned):
        raise InputError(f"The detector {lacks[0]}; generate from more photos.")
    for lack in lacks:
        say(f"Not trained: {lack}.")
    needed = any(config.design == "default" for config in detectors)
    name = trusted_victim(recipe.victim, victim) if needed else None
    most_ranks = min(min(examples) // 2, max(1, recipe.training.batch_size // SHARE))
    return Syllabus(run, recipe, name, list(sizes), detectors, most_ranks)
