"""What `evaluate` does and prints."""

from attrdet.cli.options import Options
from attrdet.farm.session import Session
from attrdet.store.folder import Folder
from attrdet.store.run import Run


def evaluate(options: Options, session: Session) -> None:
    from attrdet.farm.evaluate import evaluate
    from attrdet.report.page import PAGE
    from attrdet.report.stress import STRESS, Stress
    from attrdet.report.tables import stress_tables, tables
    from attrdet.stages.stress import PHOTOS

    run = Run(Folder.at(options.out))
    photos = options.stress_photos or (PHOTOS if options.stress else 0)
    metrics = evaluate(session, run, options.workers, options.victim, options.rivals, photos)
    print(f"\n{tables(metrics)}")
    if photos:
        print(f"\n{stress_tables(Stress.model_validate_json(run.folder.read(STRESS)))}")
    print(f"\nThe report: {run.folder}/{PAGE}", flush=True)
