"""What the commands do and print. Each step imports only what it needs."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from attrdet.cli.options import Options
from attrdet.errors import InputError
from attrdet.farm.session import Session
from attrdet.recipe import Recipe
from attrdet.stages.status import describe_generation, require_photos, status_of
from attrdet.store.folder import Folder
from attrdet.store.run import Run


def generate(options: Options, session: Session) -> None:
    from attrdet.farm.generate import generate
    from attrdet.stages.planning import plan_work

    if options.images is None:
        raise InputError("No photos were named; give a folder, or set images in attrdet.toml.")
    images, run, recipe = Folder.at(options.images), _run(options), options.new_recipe()
    work = plan_work(images, run, recipe, options.labels, options.limit, options.shard_size)
    generate(session, work, options.workers)
    run.complete_receipts()
    status = status_of(run)
    print(describe_generation(status), flush=True)
    require_photos(status)


def train(options: Options, session: Session) -> None:
    from attrdet.detectors.config import read_config
    from attrdet.farm.train import train
    from attrdet.stages.syllabus import plan_training

    run = _run(options)
    syllabus = plan_training(run, options.for_training(run.manifest.recipe), options.victim)
    train(session, syllabus, options.workers)
    for planned in syllabus.detectors:
        folder = run.detector(planned.name)
        config = read_config(folder)
        accuracy = f"validation accuracy {config.validation_accuracy:.1%}"
        print(f"{folder}: epoch {config.epoch}, {accuracy}", flush=True)


def evaluate(options: Options, session: Session) -> None:
    from attrdet.farm.evaluate import evaluate
    from attrdet.report.tables import tables

    results = evaluate(session, _run(options), options.workers, options.victim)
    print(f"\n{tables(results)}", flush=True)


def everything(options: Options, session: Session) -> None:
    generate(options, session)
    # The user has named the victim, if only through a recipe.
    options = options.model_copy(update={"victim": options.new_recipe().victim})
    train(options, session)
    evaluate(options, session)


def status(options: Options, as_json: bool) -> None:
    found = status_of(_run(options))
    if as_json:
        print(json.dumps(found))
        return
    print(describe_generation(found))
    print(f"Detectors: {', '.join(found['detectors']) or 'none yet'}")
    print(f"Evaluated: {'yes' if found['evaluated'] else 'not yet'}")


def detect(options: Options, paths: list[str], as_json: bool) -> tuple[int, int]:
    """Returns how many files were attacked, and how many were unreadable."""
    files = [file for path in paths for file in _files(path)]
    precision = Recipe().changed({"precision": options.precision}).precision
    from attrdet.stages.detect import Detector, Failure

    detector = Detector(options.detector or options.out, options.victim, precision)
    attacked = failed = 0
    for result in detector.stream(files):
        if isinstance(result, Failure):
            failed += 1
            text = f"unreadable ({result.error})"
        else:
            attacked += result.attacked
            patch = f", patch at {list(result.box)}" if result.box else ""
            word = "ATTACKED" if result.attacked else "benign"
            text = f"{word} (score {result.score:.2f}, class {result.predicted_class}{patch})"
        print(json.dumps(asdict(result)) if as_json else f"{result.path}: {text}", flush=True)
    return attacked, failed


def _files(path: str) -> Iterator[str]:
    from attrdet.store.images import is_image_name

    if not Path(path).is_dir():
        yield path
        return
    names = sorted(name for name, _ in Folder.at(path).walk() if is_image_name(name))
    if not names:
        raise InputError(f"No photos found in {path}; give image files or a folder that has some.")
    yield from (str(Path(path, name)) for name in names)


def _run(options: Options) -> Run:
    return Run(Folder.at(options.out))
