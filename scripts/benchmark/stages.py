"""attrdet in one process, without Ray.

python -m scripts.benchmark.stages whole  VICTIM PRECISION PHOTOS OUT   generates a run
python -m scripts.benchmark.stages stages VICTIM PRECISION PHOTOS       times each stage
"""

import json
import sys
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from attrdet.attacks import attack
from attrdet.attributions import attribute
from attrdet.attributions.gradients import logit_of
from attrdet.attributions.heatmap import render
from attrdet.recipe import Recipe, load_recipe
from attrdet.stages.batching import stack
from attrdet.stages.generate import generate_in_process
from attrdet.stages.planning import plan_work
from attrdet.store.folder import Folder
from attrdet.store.images import encode_png, read_photo
from attrdet.store.run import Run
from attrdet.victim import Victim, to_unit
from attrdet.victim.hardware import default_device
from attrdet.victim.tuning import gradient
from scripts.benchmark.measure import Stopwatch, best_seconds

PAPER = load_recipe("paper")


def unfiltered(victim: str, precision: str) -> Recipe:
    work = {"attacks": PAPER.attacks, "attributions": PAPER.attributions}
    return Recipe.parse({"victim": victim, "precision": precision, **work})


def whole(recipe: Recipe, photos: str, out: str) -> None:
    size = len(list(Path(photos).iterdir()))
    work = plan_work(Folder.at(photos), Run(Folder.at(out)), recipe, shard_size=size)
    generate_in_process(work, default_device())


def stages(recipe: Recipe, photos: str) -> None:
    """Seconds per image, and the arithmetic rates in GFLOP/s."""
    victim, watch = Victim.load(recipe.victim, precision=recipe.precision), Stopwatch()
    files = sorted(Path(photos).iterdir())[: victim.batch_size]
    traits = victim.traits
    photos_read = (read_photo(str(file), traits.size, traits.interpolation) for file in files)
    pixels = stack((photo.pixels for photo in photos_read), victim.device)
    images, classes = to_unit(pixels), victim.predict(pixels)

    one_gradient = best_seconds(lambda: gradient(victim.network, images, logit_of(classes)), 5)
    with FlopCounterMode(display=False) as counter:
        victim.reference(images)
    side = 2048 if victim.device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=victim.device).to(victim.network.dtype)
    rates = {
        "gradient": 2 * counter.get_total_flops() / one_gradient / 1e9,
        "matrix": 2 * side**3 / best_seconds(lambda: matrix @ matrix, 10) / 1e9,
    }
    for name in recipe.attacks:
        with watch.time(name):
            attack(victim, recipe.attack(name), pixels, classes, range(len(pixels)))
    for names in (["ig"], ["gbp"], ["idg"]):
        with watch.time(names[0]):
            maps = attribute(victim, names, recipe.attribution_settings, images, classes)
    with watch.time("render"):
        for pictures in (pixels, *(render(maps["idg"]) for _ in recipe.attributions)):
            for picture in pictures.cpu().numpy():
                encode_png(picture)
    seconds = {name: total / len(pixels) for name, total in watch.items()}
    print(json.dumps({"seconds": seconds, "rates": rates, "dtype": str(victim.network.dtype)}))


if __name__ == "__main__":
    mode, victim_name, precision_name, *rest = sys.argv[1:]
    (whole if mode == "whole" else stages)(unfiltered(victim_name, precision_name), *rest)
