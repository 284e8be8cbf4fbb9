"""What the commands on a run do and print. Each step imports only what it needs."""

import json
from pathlib import Path

from attrdet.cli.evaluating import evaluate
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
    if not images.is_folder():
        raise InputError(f"{images} is not a folder; give the folder that holds your photos.")
    session.reads.append(options.images)
    share_victim(session, recipe.victim)
    with run.locked():
        work = plan_work(images, run, recipe, options.labels, options.limit, options.shard_size)
        generate(session, work, options.workers)
    run.complete_receipts()
    status = status_of(run)
    print(describe_generation(status), flush=True)
    require_photos(status)


def train(options: Options, session: Session, recipe: Recipe | None = None) -> None:
    from attrdet.detectors.config import read_config
    from attrdet.farm.train import train
    from attrdet.stages.syllabus import plan_training

    run = _run(options)
    recipe = recipe or options.for_training(run.manifest.recipe)
    with run.locked():
        syllabus = plan_training(run, recipe, options.victim)
        share_victim(session, syllabus.victim)
        train(session, syllabus, options.workers)
        if recipe != run.manifest.recipe:  # Else a bare `train` would go back to the old settings.
            run.write_manifest(run.manifest.model_copy(update={"recipe": recipe}))
    for planned in syllabus.detectors:
        folder = run.detector(planned.name)
        config = read_config(folder)
        accuracy = f"validation accuracy {config.validation_accuracy:.1%}"
        calibration = f"; {config.calibration}" if config.calibration else ""
        print(f"{folder}: epoch {config.epoch}, {accuracy}{calibration}", flush=True)


def everything(options: Options, session: Session) -> None:
    generate(options, session)
    # The user has named the victim, if only through a recipe.
    recipe = options.new_recipe()
    options = options.model_copy(update={"victim": recipe.victim})
    train(options, session, recipe if options.recipe else None)
    evaluate(options, session)


def status(options: Options, as_json: bool) -> None:
    found = status_of(_run(options))
    if as_json:
        print(json.dumps(found))
        return
    print(describe_generation(found))
    print(f"Detectors: {', '.join(found['detectors']) or 'none yet'}")
    print(f"Evaluated: {'yes' if found['evaluated'] else 'not yet'}")


def share_victim(session: Session, victim: str | None) -> None:
    """Its code is sent to the workers, whereas a model folder must be on shared storage."""
    if victim:
        (session.reads if Path(victim).is_dir() else session.imports).append(victim)


def _run(options: Options) -> Run:
    return Run(Folder.at(options.out))
