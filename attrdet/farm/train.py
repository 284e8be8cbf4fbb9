"""Training: starts Ray Train on what a run still lacks, and shows its progress."""

import json
import threading
from collections.abc import Callable

from attrdet.console import progress, say
from attrdet.farm.session import Session
from attrdet.stages.syllabus import Syllabus


def train(session: Session, syllabus: Syllabus, workers: int | None) -> None:
    if not syllabus.detectors:
        say("Every detector is trained already.")
        return
    settings = syllabus.recipe.training
    slots = session.slots(workers or settings.ranks, syllabus.most_ranks)
    from attrdet.farm.ray_train import fit

    say(f"Training {', '.join(config.name for config in syllabus.detectors)} on {slots}.")
    finished = threading.Event()
    epochs = settings.epochs * len(syllabus.detectors)
    with progress("train", "epochs", epochs, warms_up=True) as update:
        watcher = threading.Thread(target=_watch, args=(syllabus, update, finished), daemon=True)
        watcher.start()
        try:
            fit(syllabus, slots)
        finally:
            finished.set()
            watcher.join()
    syllabus.run.folder.delete("checkpoints")


def _watch(syllabus: Syllabus, update: Callable[[float], None], finished: threading.Event) -> None:
    logs, shown, last = syllabus.run.folder / "logs", 0, False
    while not last:
        last, epochs = finished.wait(1), 0
        for config in syllabus.detectors:
            if logs.exists(name := f"{config.name}/history.json"):
                history = json.loads(logs.read(name))
                epochs += len(history["epochs"]) * (history["fingerprint"] == config.fingerprint)
        if epochs != shown:
            update(shown := epochs)
