"""A check of the CUDA path that needs no Ray and no download."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import typer
from torch import Tensor

from attrdet.attacks import attack
from attrdet.attacks.loop import ascend, misleading
from attrdet.attacks.norms import Linf
from attrdet.attributions import heatmaps
from attrdet.attributions.gradients import logit_of
from attrdet.recipe import ATTACKS, Attribution
from attrdet.stages.batching import stack
from attrdet.store.images import read_photo
from attrdet.victim import Victim, to_unit
from attrdet.victim.tuning import gradient
from attrdet.victim.windows import Window
from scripts.benchmark.measure import best_seconds, print_table
from scripts.benchmark.subjects import RANDOM_RESNET101, gather_photos


def check_cuda(victim: str = RANDOM_RESNET101, device: str = "cuda", count: int = 8) -> None:
    """Compares the tuned path with fp32, then times it with and without CUDA graphs."""
    if device == "cuda" and not torch.cuda.is_available():
        raise typer.BadParameter("There is no CUDA device; --device cpu checks the CPU path.")
    fast = Victim.load(victim, device=torch.device(device))
    exact = Victim(fast.reference, fast.traits, "fp32", fast.device)
    with TemporaryDirectory() as scratch:
        files = gather_photos(None, count, Path(scratch, "photos"))
        photos = [read_photo(str(file), fast.traits.size, "bilinear") for file in files]
    pixels = stack((photo.pixels for photo in photos), fast.device)
    images, classes = to_unit(pixels), fast.predict(pixels)
    print(f"{fast.network.dtype}, fused: {fast.network.fused}, batches of {fast.batch_size}")

    def grad(forward: torch.nn.Module) -> Tensor:
        return gradient(forward, images, logit_of(classes))[1]

    checks = [
        ("fp32 gradient's correlation", _alike(grad(exact.network), grad(fast.reference)), 0.99)
    ]
    window = Window(torch.arange(2 * count).view(-1, 2) * 7 % 150, (39, 39))
    patches = torch.stack(
        [x[:, i : i + 39, j : j + 39] for x, (i, j) in zip(images, window.corners, strict=True)]
    )
    restricted = fast.network.of_patch(images, window)
    checks.append(
        ("patch logits' correlation", _alike(restricted(patches), fast.network(images)), 0.99)
    )
    names = ["ig", "gbp", "idg"]
    ours, theirs = (heatmaps(v, names, Attribution(), pixels, classes) for v in (fast, exact))
    checks += [
        (f"{n} heat map's correlation", _alike(ours[n][:, 0], theirs[n][:, 0]), 0.9) for n in names
    ]
    attacked = attack(fast, ATTACKS["pgd-linf"], pixels, classes, range(count)).pixels
    fooled = float((fast.predict(attacked) != classes).float().mean())
    checks.append(("pgd-linf's success", fooled, 0.9))
    print_table(["Check", "Found", "At least"], *checks)
    if fast.device.type == "cuda":
        _time_on_gpu(fast, images)
    raise typer.Exit(any(not found >= least for _, found, least in checks))


def _alike(ours: Tensor, theirs: Tensor) -> float:
    pairs = torch.stack([ours.flatten(1), theirs.flatten(1)], dim=1).double()
    return float(torch.stack([torch.corrcoef(pair)[0, 1] for pair in pairs]).mean())


def _time_on_gpu(victim: Victim, images: Tensor) -> None:
    x = images[torch.arange(victim.batch_size) % len(images)]
    classes = torch.zeros(len(x), dtype=torch.long, device=x.device)
    objective = misleading(classes, classes == 0, victim.traits.num_classes)
    step = partial(ascend, victim.network, x, objective, Linf(x, x.new_tensor(8 / 255)), 0.01, 1)
    eager = best_seconds(step, 5)
    torch.cuda.set_sync_debug_mode("error")  # Raises if the step waits for the host.
    step()
    torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    print_table(
        ["One PGD step", "Milliseconds per image"],
        ["as attrdet runs it", 1e3 * eager / len(x)],
        ["as a CUDA graph", 1e3 * best_seconds(graph.replay, 5) / len(x)],
    )
