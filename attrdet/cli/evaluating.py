"""What `evaluate` does and prints."""

from attrdet.cli.options import Options
from attrdet.farm.session import Session
from attrdet.store.folder import Folder
from attrdet.store.run import Run


def evaluate(options: Options, session: Session) -> None:
    from attrdet.farm.evaluate import evaluate
    from attrdet.report.tables import tables

    run = Run(Folder.at(options.out))
    metrics = evaluate(session, run, options.workers, options.victim, options.rivals)
    print(f"\n{tables(metrics)}", flush=True)
