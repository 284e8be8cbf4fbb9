"""Which of the rivals' work a run holds already, and which remains."""

from collections.abc import Iterable, Mapping, Sequence

from pydantic import ValidationError

from attrdet.console import say
from attrdet.detectors.rivals import RIVALS, Choice
from attrdet.recipe import fingerprint, slug
from attrdet.report.rivals import Fit, Outcome
from attrdet.stages.tasks import Extract, FitRival
from attrdet.store.receipt import Receipt
from attrdet.store.run import Run

OUTCOME = "outcome.json"


class Contest:
    def __init__(self, run: Run, receipts: Mapping[int, Receipt], named: Sequence[Choice]) -> None:
        self.run, self.attacks = run, run.manifest.recipe.attacks
        self.digests = {index: each.sha256 for index, each in receipts.items() if each.sha256}
        self.settings = fingerprint(run.manifest.data_settings, run.manifest.victim_digest)
        self.data = fingerprint(self.settings, list(self.digests.items()))
        versions = {choice.name: choice.version for choice in named}
        self._done: dict[str, Outcome] = {}
        for stored in self._stored():
            if stored.data == self.data and versions.get(stored.name) in (None, stored.version):
                self._done[stored.name] = stored
            elif stored.name not in versions:
                say(
                    f"Left out {stored.name}: the run's photos have changed since it was scored; "
                    f"pass --rivals {stored.name} to score it again."
                )
        self.pending = {
            choice: Outcome(name=choice.name, version=choice.version, data=self.data)
            for choice in named
            if choice.name not in self._done
        }

    def extractions(self) -> list[Extract]:
        present = {f"rivals/{name}" for name, _ in (self.run.folder / "rivals").walk()}
        tasks = []
        for shard in self.digests:
            files = ((choice, self._file(choice, shard)) for choice in self.pending)
            if missing := tuple((choice, file) for choice, file in files if file not in present):
                tasks.append(Extract(shard, missing))
        return tasks

    def fits(self) -> list[FitRival]:
        """For when the extractions are done."""
        return [
            FitRival(choice, attack, tuple((s, self._file(choice, s)) for s in self.digests))
            for choice in self.pending
            for attack in self.attacks
        ]

    def record(self, task: FitRival, departures: list[str], fit: Fit | str) -> None:
        """Saves a rival's outcome once it has every attack."""
        choice, outcome = task.rival, self.pending[task.rival]
        outcome.departures = departures
        if isinstance(fit, str):
            outcome.not_applicable[task.attack] = fit
        else:
            outcome.fits[task.attack] = fit
        if len(outcome.fits) + len(outcome.not_applicable) == len(self.attacks):
            self.run.folder.write(f"{_home(choice)}/{OUTCOME}", outcome.model_dump_json().encode())
            self._done[choice.name] = outcome
            features = self.run.folder / _home(choice) / "features"
            for entry in features.entries():
                if entry.base_name != self._version(choice):
                    features.delete(entry.base_name)

    def outcomes(self) -> list[Outcome]:
        """Of every rival that has been scored on the run's present data, now or earlier."""
        names = dict.fromkeys([*RIVALS, *sorted(self._done)])
        return [self._done[name] for name in names if name in self._done]

    def _stored(self) -> Iterable[Outcome]:
        for entry in (self.run.folder / "rivals").entries():
            if (folder := self.run.folder / "rivals" / entry.base_name).exists(OUTCOME):
                try:
                    yield Outcome.model_validate_json(folder.read(OUTCOME))
                except ValidationError:
                    say(f"{folder}/{OUTCOME} is damaged; name that rival to score it again.")

    def _version(self, choice: Choice) -> str:
        return fingerprint(choice.version, self.settings)

    def _file(self, choice: Choice, shard: int) -> str:
        name = f"shard-{shard:05d}-{self.digests[shard][:12]}.safetensors"
        return f"{_home(choice)}/features/{self._version(choice)}/{name}"


def _home(choice: Choice) -> str:
    suffix = "" if choice.name in RIVALS else f"-{fingerprint(choice.name)}"
    return f"rivals/{slug(choice.name).strip('-')}{suffix}"
