"""The paper's generation, glued from torchattacks, Captum and matplotlib as one would today.

    python -m scripts.benchmark.stock VICTIM OUT [ATTACK_BATCH PATH_BATCH PHOTO...]

Without photos it prints its best batch sizes; with them, seconds by stage and attack successes.
"""

import json
import sys
import warnings
from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
import torchattacks
from captum.attr import GuidedBackprop, IntegratedGradients, visualization
from matplotlib.colors import LinearSegmentedColormap
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image, to_tensor

from attrdet.attributions.path import place_samples
from attrdet.victim.hardware import default_device
from attrdet.victim.loading import load_classifier
from scripts.benchmark.measure import Stopwatch, fastest_batch

POINTS, PATCH_SIDE = 50, 39
BLUE = LinearSegmentedColormap.from_list("", [(0, "#ffffff"), (0.25, "#0000ff"), (1, "#0000ff")])


class Stock:
    def __init__(self, victim: str, out: Path) -> None:
        model, traits = load_classifier(victim)
        self.device, self.out, self.size = default_device(), out, traits.size
        self.model = model.to(self.device)
        self.baseline = torch.tensor(traits.mean, device=self.device).view(1, 3, 1, 1)
        self.watch, self.fooled = Stopwatch(), Counter[str]()
        self.path_batch = POINTS

    def best_batches(self) -> list[int]:
        images = torch.rand(128, 3, self.size, self.size, device=self.device)
        one_step = torchattacks.PGD(self.model, steps=1)
        sizes = (1, 2, 4, 8) if self.device.type == "cpu" else (16, 32, 64, 128)
        attack = fastest_batch(lambda n: one_step(images[:n], torch.zeros(n).long()), sizes)
        return [attack, min(attack, POINTS)]

    def process(self, photos: list[Path]) -> None:
        resized = [Image.open(p).convert("RGB").resize((self.size,) * 2, 2) for p in photos]
        images = torch.stack([to_tensor(image) for image in resized]).to(self.device)
        with torch.no_grad():
            labels = self.model(images).argmax(1)
        variants = {"none": images}
        for name, attack in (
            ("pgd-linf", torchattacks.PGD(self.model, 8 / 255, 2 / 255, steps=50)),
            ("pgd-l2", torchattacks.PGDL2(self.model, 1.0, 0.2, steps=50)),
        ):
            attack.set_mode_targeted_by_function(lambda _, y: (y + 100) % 1000, quiet=True)
            with self.watch.time(name):
                variants[name] = attack(images, labels)
        with self.watch.time("lavan-3"):
            variants["lavan-3"] = self.lavan(images, labels)
        for name, batch in variants.items():
            with torch.no_grad():
                predicted = self.model(batch).argmax(1)
            for photo, image, now, before in zip(photos, batch, predicted, labels, strict=True):
                if name == "none" or now != before:
                    self.fooled[name] += 1
                    self.attribute(image[None], int(now), f"{photo.stem}-{name}")

    def lavan(self, images: Tensor, labels: Tensor) -> Tensor:
        mask = torch.zeros_like(images)
        for each in mask:
            top, left = torch.randint(self.size - PATCH_SIDE + 1, (2,))
            each[:, top : top + PATCH_SIDE, left : left + PATCH_SIDE] = 1
        x = images * (1 - mask) + torch.rand_like(images) * mask
        best, highest = x, torch.full_like(labels, -1.0, dtype=torch.float)
        for _ in range(250):
            x = x.detach().requires_grad_()
            loss = F.cross_entropy(self.model(x), labels, reduction="none")
            (grad,) = torch.autograd.grad(loss.sum(), x)
            best = x.detach().where((loss > highest).view(-1, 1, 1, 1), best)
            highest = highest.maximum(loss.detach())
            x = (x + 0.05 * grad.sign() * mask).clamp(0, 1)
        return best

    def attribute(self, image: Tensor, target: int, name: str) -> None:
        maps, baseline = {}, self.baseline.expand_as(image)
        with self.watch.time("ig"):
            maps["ig"] = IntegratedGradients(self.model).attribute(
                image, baseline, target, None, POINTS, "riemann_trapezoid", self.path_batch
            )
        with self.watch.time("gbp"):
            maps["gbp"] = GuidedBackprop(self.model).attribute(
                image.clone().requires_grad_(), target
            )
        with self.watch.time("idg"):
            maps["idg"] = self.idg(image - baseline, target)
        with self.watch.time("render"):
            to_pil_image(image[0]).save(self.out / f"{name}.png")
            for method, attribution in maps.items():
                figure = plt.figure(figsize=(self.size / 100,) * 2, dpi=100)
                visualization.visualize_image_attr(
                    attribution[0].permute(1, 2, 0).detach().cpu().numpy(),
                    plt_fig_axis=(figure, figure.add_axes((0, 0, 1, 1))),
                    cmap=BLUE,
                    use_pyplot=False,
                )
                figure.savefig(self.out / f"{name}-{method}.png")
                plt.close(figure)

    def idg(self, span: Tensor, target: int) -> Tensor:
        def points(alphas: Tensor) -> tuple[Tensor, ...]:
            return (self.baseline + alphas.view(-1, 1, 1, 1).to(span) * span).split(self.path_batch)

        with torch.no_grad():
            pilot = torch.cat(
                [self.model(x)[:, target] for x in points(torch.linspace(0, 1, POINTS))]
            )
        _, alphas, widths, _ = place_samples(pilot.cpu())
        logits, grads = [], []
        for batch in points(alphas):
            x = batch.detach().requires_grad_()
            logits.append(self.model(x)[:, target])
            grads.append(torch.autograd.grad(logits[-1].sum(), x)[0])
        weights = torch.cat(logits).detach().cpu().diff() / alphas.diff() * widths[1:]
        return span * torch.tensordot(weights.to(span), torch.cat(grads)[1:], dims=1)


def main(victim: str, out: str, *work: str) -> None:
    plt.switch_backend("agg")
    warnings.simplefilter("ignore", UserWarning)  # Captum announces its hooks at every call.
    torch.backends.cudnn.benchmark = True
    stock = Stock(victim, Path(out))
    if not work:
        print(json.dumps(stock.best_batches()))
        return
    batch, stock.path_batch, photos = int(work[0]), int(work[1]), list(map(Path, work[2:]))
    with stock.watch.time("all"):
        for start in range(0, len(photos), batch):
            stock.process(photos[start : start + batch])
    print(json.dumps({"seconds": stock.watch, "fooled": stock.fooled}))


if __name__ == "__main__":
    main(*sys.argv[1:])
