"""The command line. Results go to stdout and progress to stderr; --help loads no torch."""

import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from attrdet.cli import evaluating, judging, steps
from attrdet.cli import options as o
from attrdet.cli.options import Options
from attrdet.console import say
from attrdet.errors import AttrdetError, gist
from attrdet.farm.session import Session
from attrdet.store.folder import Folder
from attrdet.store.samples import copy_samples

Step = Callable[[Options, Session], None]

app = typer.Typer(
    help="Tells you whether an image was made to fool your classifier.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _on_ray(step: Step, options: Options) -> None:
    ending, cause = signal.SIGINT, "Interrupted"

    def terminate(*_: object) -> None:
        nonlocal ending, cause
        ending, cause = signal.SIGTERM, "Ended by SIGTERM"
        raise KeyboardInterrupt  # The one exception that Ray's waits pass on.

    signal.signal(signal.SIGTERM, terminate)
    try:
        with Session(options.address, options.cpus) as session:
            session.writes.append(options.out)
            session.imports += [name.strip() for name in (options.rivals or "").split(",")]
            steps.share_victim(session, options.victim)
            step(options, session)
    except KeyboardInterrupt:
        say(f"attrdet: {cause}; finished work is kept, and the same command goes on from there.")
        raise typer.Exit(128 + ending) from None


@app.command()
def demo(
    out: Annotated[str, typer.Option(metavar="RUN", help="The run's folder.")] = "runs/demo",
) -> None:
    """Run every stage on bundled sample photos."""
    photos = str(copy_samples(Folder.at(out)))
    _on_ray(steps.everything, Options(images=photos, out=out, recipe="demo", address="local"))
    print("\nSo few photos prove the plumbing, not an accuracy. Next:")
    print(f"  attrdet detect PHOTO --detector {out}\n  attrdet run YOUR_PHOTOS")


def _from_photos(name: str, step: Step, help: str) -> None:
    @app.command(name, help=help)
    def command(
        images: o.Images = None,
        out: o.Out = None,
        workers: o.Workers = None,
        cpus: o.Cpus = None,
        address: o.Address = None,
        recipe: o.RecipeName = None,
        victim: o.VictimName = None,
        attack: o.Attacks = None,
        attribution: o.Attributions = None,
        labels: o.Labels = None,
        max_subject: o.MaxSubject = None,
        precision: o.PrecisionName = None,
        limit: o.Limit = None,
        shard_size: o.ShardSize = None,
        seed: o.Seed = None,
        epochs: o.Epochs = None,
        architecture: o.Architecture = None,
        false_alarms: o.FalseAlarms = None,
    ) -> None:
        flags = {key: value for key, value in locals().items() if key in Options.model_fields}
        _on_ray(step, Options.gather(**flags))


_from_photos("run", steps.everything, "Generate, train and evaluate.")
_from_photos("generate", steps.generate, "Attack photos and store them with their heat maps.")


@app.command()
def train(
    out: o.RunFolder = None,
    workers: o.Workers = None,
    cpus: o.Cpus = None,
    address: o.Address = None,
    recipe: o.RecipeName = None,
    victim: o.VictimName = None,
    epochs: o.Epochs = None,
    architecture: o.Architecture = None,
    false_alarms: o.FalseAlarms = None,
) -> None:
    """Train a run's detectors."""
    _on_ray(steps.train, Options.gather(**locals()))


@app.command()
def evaluate(
    out: o.RunFolder = None,
    workers: o.Workers = None,
    cpus: o.Cpus = None,
    address: o.Address = None,
    victim: o.VictimName = None,
    rivals: o.Rivals = None,
    stress: o.Stress = None,
    stress_photos: o.StressPhotos = None,
) -> None:
    """Score a run's detectors on its test split."""
    _on_ray(evaluating.evaluate, Options.gather(**locals()))


@app.command()
def status(out: o.RunFolder = None, as_json: o.Json = False) -> None:
    """Show how far a run has come."""
    steps.status(Options.gather(out=out), as_json)


@app.command()
def detect(
    paths: o.Paths,
    detector: o.DetectorFolder = None,
    victim: o.VictimName = None,
    precision: o.PrecisionName = None,
    as_json: o.Json = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Mask or purify flagged images, and classify again.")
    ] = False,
    explain: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write a picture of each verdict here.")
    ] = None,
    fail_on_attack: Annotated[
        bool, typer.Option("--fail-on-attack", help="Exit with 3 if any image is attacked.")
    ] = False,
) -> None:
    """Judge images with a trained detector."""
    options = Options.gather(detector=detector, victim=victim, precision=precision)
    attacked, failed = judging.detect(options, paths, as_json, repair, explain)
    raise typer.Exit(1 if failed else 3 if attacked and fail_on_attack else 0)


@app.command()
def calibrate(
    paths: o.Paths,
    detector: o.DetectorFolder = None,
    victim: o.VictimName = None,
    false_alarms: o.FalseAlarms = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where to save it. Default: in place.")
    ] = None,
) -> None:
    """Set a detector's threshold on your own benign photos."""
    options = Options.gather(detector=detector, victim=victim, false_alarms=false_alarms)
    judging.calibrate(options, paths, out)


def main() -> None:
    try:
        app(prog_name="attrdet")
    except AttrdetError as error:
        say(f"attrdet: {error}")
        sys.exit(error.exit_code)
    except OSError as error:
        say(f"attrdet: {gist(error)}; fix that and run this again.")
        sys.exit(1)
