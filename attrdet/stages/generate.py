"""Makes one shard: select, attack, attribute, publish."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attrdet.attacks import attack, check_attack
from attrdet.attacks.loop import Attacked
from attrdet.attributions import check_attributions, heatmaps
from attrdet.errors import InputError
from attrdet.recipe import BENIGN, Recipe
from attrdet.seeds import derive
from attrdet.stages.batching import batched, stack
from attrdet.stages.labelling import FEWEST, check_labels, classes_of
from attrdet.stages.planning import VictimFacts, Work
from attrdet.stages.selection import rejection, split_of
from attrdet.stages.trial import culprits
from attrdet.store import shards
from attrdet.store.folder import Folder
from attrdet.store.images import Photo, Pixels, UnreadableImage, encode_png
from attrdet.store.photos import Entry, PhotoReader
from attrdet.store.plan import Shard, shards_of
from attrdet.store.receipt import Receipt
from attrdet.store.run import MANIFEST, Run
from attrdet.victim import Victim

TRIAL_AFTER = 2  # Unfinished attempts at a shard. One is most often a worker that was pre-empted.
CRASHES = "crashes the process that reads or classifies it"


@dataclass(frozen=True)
class _Subject:
    source: str
    photo: Photo
    true_class: int | None
    predicted_class: int = -1


class ShardMaker:
    def __init__(self, images: Folder, out: Folder, recipe: Recipe, device: torch.device) -> None:
        self.images, self.run, self.recipe = images, Run(out), recipe
        self.victim = Victim.load(recipe.victim, recipe.image_size, recipe.precision, device)
        self.threads = ThreadPoolExecutor(torch.get_num_threads())  # For decoding and encoding.
        self.reader = PhotoReader(images, self.victim.traits.size, self.victim.traits.interpolation)

    def describe(self, labels: Sequence[str], from_folders: bool) -> VictimFacts:
        """Also raises InputError for any setting that this victim cannot serve."""
        traits, network = self.victim.traits, self.victim.network
        classes = classes_of(traits, labels, from_folders)
        for name in self.recipe.attacks:
            check_attack(self.victim, self.recipe.attack(name))
        check_attributions(self.victim, self.recipe.attributions, self.recipe.attribution_settings)
        if self.recipe.training.detectors == "paper":  # Better now than after hours of this.
            from attrdet.detectors.paper import check_architecture

            check_architecture(self.recipe.training.architecture)
        path = f"{str(network.dtype).removeprefix('torch.')} on {self.victim.device.type}"
        return VictimFacts(traits.digest, traits.size, classes, path + ", fused" * network.fused)

    def check(self, sample: Sequence[Entry], classes: Mapping[str, int]) -> None:
        """Raises InputError if the sample's labels cannot be meant for this victim."""
        if len(sample := [entry for entry in sample if entry.label in classes]) < FEWEST:
            return
        with self.run.attempt("labels") as failed:
            if failed >= TRIAL_AFTER:
                blamed = set(culprits(self.images, self.recipe, sample))
                sample = [entry for entry in sample if entry.source not in blamed]
            check_labels(self.victim, self._labelled(sample, classes), len(sample))

    def work(self, shard: Shard) -> Iterator[float]:
        """Yields how many of the shard's photos are done, and publishes the shard at the end."""
        if not self.run.folder.exists(MANIFEST):
            raise InputError(f"A worker cannot see {self.run.folder}; put --out on shared storage.")
        self.victim.expect(self.run.manifest.victim_digest)
        receipt = Receipt(photos=len(shard.entries))
        with self.run.attempt(str(shard.index)) as failed:
            if failed >= TRIAL_AFTER:
                for source in culprits(self.images, self.recipe, shard.entries):
                    if source:
                        receipt.drop_unreadable(source, CRASHES)
                    yield 0
            entries = [entry for entry in shard.entries if entry.source not in receipt.unreadable]
            rows = yield from self._make(entries, receipt)
            parquet = shards.encode(rows, self.recipe.attributions) if rows else None
            if Run(self.run.folder).manifest.id != self.run.manifest.id:
                raise InputError(f"Another command has started {self.run.folder} afresh.")
            self.run.publish(shard.index, parquet, receipt)
        yield receipt.photos

    def _make(
        self, entries: list[Entry], receipt: Receipt
    ) -> Generator[float, None, list[shards.Row]]:
        rows: list[shards.Row] = []
        variants = (BENIGN, *self.recipe.attacks)
        selected = self._select(entries, self.run.manifest.classes, receipt)
        # Several batches at a time: attacks regroup the photos by the settings that they drew.
        for subjects in batched(selected, 4 * self.victim.batch_size):
            for done, variant in enumerate(variants, 1):
                rows += self._rows(subjects, variant)
                yield receipt.kept + len(subjects) * done / len(variants)
            receipt.splits.update(split_of(each.photo, self.recipe.seed) for each in subjects)
        for row in rows:
            if row["label"]:
                receipt.fooled[row["split"]][row["attack"]] += 1
            for column, cell in row.items():
                if isinstance(cell, Future):
                    row[column] = {"bytes": cell.result(), "path": None}
        return sorted(rows, key=lambda row: row["source"])

    def _select(
        self, entries: list[Entry], classes: Mapping[str, int], receipt: Receipt
    ) -> Iterator[_Subject]:
        def loaded() -> Iterator[_Subject]:
            photos = self.threads.map(self._load, self.reader.readers(entries))
            for entry, photo in zip(entries, photos, strict=True):
                if isinstance(photo, Photo):
                    yield _Subject(entry.source, photo, classes.get(entry.label))
                elif isinstance(photo, str):
                    receipt.dropped[photo] += 1
                else:
                    receipt.drop_unreadable(entry.source, str(photo))

        for subjects in batched(loaded(), self.victim.batch_size):
            predictions = self.victim.predict(self._pixels(subjects)).tolist()
            for subject, predicted in zip(subjects, predictions, strict=True):
                true = predicted if subject.true_class is None else subject.true_class
                if self.recipe.selection.correct_only and true != predicted:
                    receipt.dropped["misclassified"] += 1
                else:
                    yield replace(subject, true_class=true, predicted_class=predicted)

    def _load(self, read: Callable[[], Photo | UnreadableImage]) -> Photo | str | UnreadableImage:
        """The photo, or the reason to drop it. A storage fault is no such reason, and raises."""
        photo = read()
        return (rejection(photo, self.recipe) if isinstance(photo, Photo) else None) or photo

    def _labelled(
        self, entries: Sequence[Entry], classes: Mapping[str, int]
    ) -> Iterator[tuple[Pixels, int]]:
        for entry, read in zip(entries, self.reader.readers(entries), strict=True):
            if isinstance(photo := read(), Photo):
                yield photo.pixels, classes[entry.label]

    def _pixels(self, subjects: list[_Subject]) -> Tensor:
        return stack((subject.photo.pixels for subject in subjects), self.victim.device)

    def _rows(self, subjects: list[_Subject], variant: str) -> list[shards.Row]:
        victim, recipe = self.victim, self.recipe
        images = Attacked(self._pixels(subjects))
        clean = torch.tensor([each.predicted_class for each in subjects], device=victim.device)
        predicted, kept = clean, list(range(len(subjects)))
        if variant != BENIGN:
            seeds = [derive(recipe.seed, variant, each.photo.digest) for each in subjects]
            images = attack(victim, recipe.attack(variant), images.pixels, clean, seeds)
            predicted = victim.predict(images.pixels)
            # An attack that happens to correct the victim has not fooled it.
            kept = [
                i
                for i, (each, now) in enumerate(zip(subjects, predicted.tolist(), strict=True))
                if now not in (each.predicted_class, each.true_class)
            ]
        if not kept:
            return []
        pixels, predicted = images.pixels[kept], predicted[kept]
        maps = heatmaps(victim, recipe.attributions, recipe.attribution_settings, pixels, predicted)
        pictures = {"image": pixels} | {shards.heatmap_column(k): v for k, v in maps.items()}
        arrays = {column: tensor.cpu().numpy() for column, tensor in pictures.items()}
        return [
            {
                "source": subjects[i].source,
                "split": split_of(subjects[i].photo, recipe.seed),
                "attack": variant,
                "label": int(variant != BENIGN),
                "true_class": subjects[i].true_class,
                "predicted_class": predicted_class,
                "box": None if images.boxes is None else images.boxes[i].tolist(),
            }
            | {column: self.threads.submit(encode_png, a[row]) for column, a in arrays.items()}
            for row, (i, predicted_class) in enumerate(zip(kept, predicted.tolist(), strict=True))
        ]


def generate_in_process(work: Work, device: torch.device) -> None:
    """All that the actors would do, without Ray."""
    maker = ShardMaker(work.images, work.run.folder, work.recipe, device)
    facts = maker.describe(work.labels, work.from_folders)
    maker.check(work.sample, facts.classes)
    work.commit(facts)
    for shard in shards_of(work.plan, work.pending):
        for _ in maker.work(shard):
            pass
