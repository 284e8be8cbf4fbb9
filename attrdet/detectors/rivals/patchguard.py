"""PatchGuard++ (Xiang and Mittal): mask local logits, and alert at a confident disagreement."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attrdet.detectors.rivals import bagnet, read_weights
from attrdet.detectors.rivals.base import Candidate, Features, Pairs, Rival, patches_only
from attrdet.recipe import AttackSettings, Lavan, patch_side

CROPS = 7  # A side.
ANSWERS = ("local model", "victim")


class PatchGuard(Rival):
    learns = False

    def departures(self) -> list[str]:
        field, _, cells = self.geometry
        crops = (
            f"Local logits come from the victim on {cells}×{cells} enlarged crops of {field} "
            "pixels, not from BagNet-33, so certified accuracy is not comparable with the paper's."
        )
        return [
            *([] if self.weights else [crops]),
            "The patches were made against the victim, not against the local model.",
            "Masked predictions are compared with the victim's answer instead of the local "
            "model's if that validates better; the certificate then covers the victim's answer.",
            "A masked prediction averages the cells that remain.",
            "The confidence threshold is tuned for detection, and the certificate uses that one.",
        ]

    @property
    def geometry(self) -> tuple[int, int, int]:
        """The pixels that a cell sees, the pixels between cells, and the cells a side."""
        if self.weights:
            return bagnet.FIELD, bagnet.STRIDE, (self.size - bagnet.FIELD) // bagnet.STRIDE + 1
        stride = round(self.size / (CROPS + 2))
        return self.size - (CROPS - 1) * stride, stride, CROPS

    def window(self, attack: AttackSettings) -> int:
        """The most cells a side that the attack's largest patch can reach."""
        assert isinstance(attack, Lavan)
        field, stride, _ = self.geometry
        patch = patch_side(max(attack.area), self.size)
        return math.ceil((patch + field - 1) / stride)

    def objection(self, attack: AttackSettings) -> str | None:
        if isinstance(attack, Lavan) and self.window(attack) >= self.geometry[2]:
            return "A patch this large can reach every cell."
        return patches_only(attack)

    @cached_property
    def local_model(self) -> nn.Module:
        assert self.weights
        victim = self.victim()
        classes = victim.traits.num_classes
        return bagnet.load_bagnet(read_weights(self.weights), classes, victim.device)

    def local_logits(self, images: Tensor) -> Tensor:
        """N×cells×classes, row by row."""
        if self.weights:
            return self.local_model(images).flatten(1, 2)
        (field, stride, cells), network = self.geometry, self.victim().network
        crops = (
            images[..., top : top + field, left : left + field]
            for top, left in product(range(0, cells * stride, stride), repeat=2)
        )
        return torch.stack(
            [network(F.interpolate(c, self.size, mode="bilinear")) for c in crops], 1
        )

    def features(self, images: Tensor) -> Features:
        local = self.local_logits(images)
        features = {
            "local model": local.mean(1).argmax(1),
            "victim": self.victim().network(images).argmax(1),
        }
        cells = torch.arange(self.geometry[2], device=images.device)
        for window in {self.window(a) for a in self.attacks.values() if not self.objection(a)}:
            starts = cells[: len(cells) - window + 1, None]
            inside = ((cells >= starts) & (cells < starts + window)).float()
            kept = 1 - torch.kron(inside, inside)  # Masks × cells.
            confidences, classes = (kept / kept.sum(1, keepdim=True) @ local).softmax(2).max(2)
            features |= {f"confidences {window}": confidences, f"classes {window}": classes}
        return features

    def candidates(self, train: Pairs, attack: AttackSettings) -> Iterator[Candidate]:
        window = self.window(attack)

        def score(answer: str, features: Features) -> Tensor:
            disagrees = features[f"classes {window}"] != features[answer][:, None]
            return (features[f"confidences {window}"] * disagrees).amax(1)

        def certify(answer: str, features: Features, truth: Tensor, threshold: float) -> Tensor:
            """One mask hides the whole patch, so a wrong answer meets a confident right one."""
            right = features[f"classes {window}"] == truth[:, None]
            confident = features[f"confidences {window}"].double() > threshold
            return (right & confident).all(1) & (features[answer] == truth)

        for answer in ANSWERS:
            setting = f"masks of {window}×{window} cells against the {answer}'s answer"
            yield Candidate(setting, partial(score, answer), partial(certify, answer))
