import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import skimage.data
import torch
from PIL import Image

from attrdet.recipe import Recipe
from attrdet.stages.generate import generate_in_process
from attrdet.stages.planning import plan_work
from attrdet.store.folder import Folder
from attrdet.store.run import Run

ROOT = Path(__file__).parent.parent
TINY = "tests.victims:tiny"
CPU = torch.device("cpu")
SAMPLES = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field")


def crops(count, size):
    """Distinct photos, cut from scikit-image's."""
    random, sources = np.random.default_rng(0), [getattr(skimage.data, n)() for n in SAMPLES[:5]]
    for index in range(count):
        source = sources[index % len(sources)]
        top, left = (random.integers(side - 150) for side in source.shape[:2])
        yield Image.fromarray(source[top : top + 150, left : left + 150]).resize((size, size))


def write_photos(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for index, photo in enumerate(crops(count, 40)):
        photo.save(folder / f"{index:03d}.png")
    return folder


def as_pixels(images):
    return (
        torch.from_numpy(np.stack([np.asarray(i) for i in images])).permute(0, 3, 1, 2).contiguous()
    )


def quick_recipe(**changes):
    """The paper's attacks with few steps, on the tiny victim."""
    attacks = ["pgd-linf", "lavan-3"]
    settings = {"pgd-linf": {"steps": 5}, "lavan-3": {"steps": 10, "area": 0.1, "step": 0.2}}
    base = {"victim": TINY, "attacks": attacks, "attack_settings": settings}
    return Recipe.parse(base).changed(changes)


def generate_here(images, out, recipe, **options):
    """`attrdet generate` without Ray."""
    work = plan_work(Folder.at(images), Run(Folder.at(out)), recipe, **options)
    generate_in_process(work, CPU)
    return work


def rows_of(run):
    return [
        row
        for file in sorted(Path(run, "data").iterdir())
        for row in pq.read_table(file).to_pylist()
    ]


def start(*arguments, cwd=ROOT, env=None):
    return subprocess.Popen(
        [sys.executable, "-m", "attrdet", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def attrdet(*arguments, code=0, **options):
    """Runs the command line, checks its exit code, and returns stdout and stderr."""
    process = start(*arguments, **options)
    try:
        out, err = process.communicate(timeout=500)
    finally:
        process.kill()
    assert process.returncode == code, err
    assert "Traceback" not in err
    return out, err
