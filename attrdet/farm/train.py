"""Training: starts Ray Train on what a run still lacks, and shows its progress."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from attrdet.console import progress, say
from attrdet.errors import AttrdetError, InputError
from attrdet.farm.session import Session
from attrdet.farm.slots import Slots
from attrdet.stages.syllabus import Syllabus


def train(session: Session, syllabus: Syllabus, workers: int | None) -> None:
    if not syllabus.detectors:
        say("Every detector is trained already.")
        return
    if old := sorted({c.name for c in syllabus.detectors} & {*syllabus.run.detector_names()}):
        say(f"The data or the settings have changed, so {', '.join(old)} will be trained anew.")
    settings = syllabus.recipe.training
    ask_for_slots = partial(session.slots, workers or settings.ranks, syllabus.most_ranks)
    slots = ask_for_slots()
    say(f"Training {', '.join(config.name for config in syllabus.detectors)} on {slots}.")
    finished = threading.Event()
    epochs = settings.epochs * len(syllabus.detectors)
    with progress("train", "epochs", epochs, warms_up=True) as update:
        watcher = threading.Thread(target=_watch, args=(syllabus, update, finished), daemon=True)
        watcher.start()
        try:
            _persevere(syllabus, slots, ask_for_slots)
        finally:
            finished.set()
            watcher.join()
    syllabus.run.folder.delete("checkpoints")


def _persevere(syllabus: Syllabus, slots: Slots, ask_for_slots: Callable[[], Slots]) -> None:
    """Resumes on what the cluster has then, until several attempts in a row get no further."""
    from attrdet.farm.failures import ATTEMPTS
    from attrdet.farm.ray_train import fit

    furthest, failures = _epochs(syllabus), 0
    while problem := fit(syllabus, slots):
        reached = _epochs(syllabus)
        furthest, failures = max(furthest, reached), 1 if reached > furthest else failures + 1
        if isinstance(problem, InputError) or failures == ATTEMPTS:
            raise problem
        say(f"{problem} Resuming on new workers.")
        before, slots = slots, ask_for_slots()
        if slots != before:
            say(f"Training goes on with {slots}.")


def _epochs(syllabus: Syllabus) -> int:
    """How many the logs hold. A storage fault is for the ranks to report."""
    logs, epochs = syllabus.run.folder / "logs", 0
    # On S3, a file that is replaced while it is read comes cut to the old one's length.
    with suppress(OSError, AttrdetError, json.JSONDecodeError):
        for config in syllabus.detectors:
            if logs.exists(name := f"{config.name}/history.json"):
                history = json.loads(logs.read(name))
                epochs += len(history["epochs"]) * (history["fingerprint"] == config.fingerprint)
    return epochs


def _watch(syllabus: Syllabus, update: Callable[[float], None], finished: threading.Event) -> None:
    shown, last = 0, False
    while not last:
        last = finished.wait(1)
        if (epochs := _epochs(syllabus)) > shown:
            update(shown := epochs)
