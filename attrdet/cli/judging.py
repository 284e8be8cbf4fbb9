"""What `detect` and `calibrate` do and print."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from attrdet.cli.options import Options
from attrdet.console import say
from attrdet.detectors.config import BUNDLED, locate, read_config
from attrdet.errors import InputError
from attrdet.store.folder import Folder
from attrdet.store.images import is_image_name
from attrdet.store.names import below, is_uri, printable, public
from attrdet.store.run import Run

if TYPE_CHECKING:
    from attrdet.stages.detect import Detector


def detect(
    options: Options, paths: list[str], as_json: bool, repair: bool, explain: str | None
) -> tuple[int, int]:
    """Returns how many files were attacked, and how many were unreadable."""
    if explain and is_uri(explain):
        raise InputError("--explain writes to a local folder; give it a path.")
    files = [file for path in paths for file in _files(path)]
    detector = _open(_choose(options), options)
    from attrdet.stages.detect import Failure

    attacked = failed = 0
    for file, result in zip(files, detector.stream(files, repair), strict=True):
        fields = asdict(result) | {"path": (shown := public(file))}
        if isinstance(result, Failure):
            failed += 1
        else:
            attacked += result.attacked
            if not repair:
                del fields["repaired_class"]
            if explain:
                fields["explanation"] = str(_unused(Path(explain), Path(shown).stem))
                detector.explain(file, result).save(fields["explanation"])
        print(json.dumps(fields) if as_json else f"{printable(shown)}: {result}", flush=True)
    return attacked, failed


def calibrate(options: Options, paths: list[str], out: str | None) -> None:
    files, source = [file for path in paths for file in _files(path)], _choose(options)
    if out is None and source == str(BUNDLED):
        raise InputError("The bundled detector stays as it is; pass --out DIR for your copy.")
    detector = _open(source, options)
    rate = {} if options.false_alarms is None else {"false_alarms": options.false_alarms}
    calibration = detector.calibrate(files, **rate)
    inside = detector.folder.root.removeprefix(Folder.at(source).root).lstrip("/")
    detector.save(out := out or (below(source, inside) if inside else source))
    print(f"{public(out)}: threshold {detector.config.threshold:.2f}; {calibration}")


def _choose(options: Options) -> str:
    """The detector that was named, else that of the run at hand, else the bundled one."""
    if options.detector:
        return options.detector
    return options.out if Run(Folder.at(options.out)).detector_names() else str(BUNDLED)


def _open(source: str, options: Options) -> "Detector":
    victim = read_config(locate(Folder.at(source))).victim  # Fails before torch has loaded.
    if not options.detector:
        name = "the bundled detector" if source == str(BUNDLED) else public(source)
        say(f"Using {name} for {victim}.")
    from attrdet.stages.detect import Detector

    return Detector(source, options.victim, options.precision or "auto")


def _files(path: str) -> Iterator[str]:
    if not (Folder.at(path).is_folder() if is_uri(path) else Path(path).is_dir()):
        yield path
        return
    names = sorted(name for name, _ in Folder.at(path).walk() if is_image_name(name))
    if not names:
        raise InputError(
            f"No photos found in {public(path)}; give image files or a folder that has some."
        )
    yield from (below(path, name) for name in names)


def _unused(folder: Path, stem: str) -> Path:
    """Never an existing file: photos in several folders may share a name."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{stem}.explained{f'-{n}' if n > 1 else ''}.png" for n in count(1))
    return next(path for path in paths if not path.exists())
