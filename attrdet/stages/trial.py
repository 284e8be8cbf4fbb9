"""Finds the photos that crash a worker, by trying each alone in a process that may die.

A photo is blamed only if two such processes die on it, so a worker that was killed or pre-empted
costs no photo.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from attrdet.errors import AttrdetError
from attrdet.recipe import Recipe
from attrdet.stages.batching import stack
from attrdet.store.folder import Folder
from attrdet.store.images import Photo
from attrdet.store.photos import Entry, PhotoReader
from attrdet.victim import to_unit
from attrdet.victim.loading import load_classifier

CPU_SECONDS = 120  # For one photo; beyond that it hangs.
MOST = 3  # Culprits in a shard. With more, it is not the photos.


def culprits(images: Folder, recipe: Recipe, entries: Sequence[Entry]) -> Iterator[str | None]:
    """For each photo in turn: its source if it is to blame, else None."""
    deaths, blamed, place = Counter[int](), set[str](), 0
    while place < len(entries):
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        ) as process:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError), process.stdin:
                pickle.dump((images, recipe, entries[place:]), process.stdin)
            if not process.stdout.readline():  # It died before any photo.
                break
            for _ in process.stdout:
                place += 1
                yield None
        if place == len(entries) or process.returncode == os.EX_IOERR:
            break
        deaths[place] += 1
        if deaths[place] == 2:
            blamed.add(entries[place].source)
            yield entries[place].source
            place += 1
        if len(blamed) > MOST:
            raise AttrdetError(
                f"Workers crash on {', '.join(sorted(blamed))} and perhaps every photo; "
                "check the victim and the workers' memory."
            )


def _try_each() -> None:
    """Prints a line when it is ready, and one after each photo."""
    lines = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The victim may print too.
    images, recipe, entries = pickle.load(sys.stdin.buffer)  # From our parent, never from a file.
    model, traits = load_classifier(recipe.victim, recipe.image_size)
    print(file=lines)
    for read in PhotoReader(images, traits.size, traits.interpolation).readers(entries):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        if isinstance(photo := read(), Photo):
            model(to_unit(stack([photo.pixels], torch.device("cpu"))))
        print(file=lines)


if __name__ == "__main__":
    try:
        _try_each()
    except AttrdetError:  # The storage's fault, which the worker itself will meet and report.
        sys.exit(os.EX_IOERR)
