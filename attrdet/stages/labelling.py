"""Whether the photos' labels are the victim's classes, and which."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from attrdet.errors import InputError
from attrdet.stages.batching import batched, stack
from attrdet.store.archives import NamedClass
from attrdet.store.images import Pixels
from attrdet.victim import Victim, to_unit
from attrdet.victim.classes import map_labels
from attrdet.victim.loading import Traits

FEWEST = 20  # Photos that a diagnosis needs.
RARELY = 0.1
OTHERWISE = "or pass --labels none to use the victim's predictions"


def classes_of(traits: Traits, labels: Sequence[str], own: bool) -> dict[str, int]:
    """`own` labels came with the photos, and may be no classes at all; a labels file's must be."""
    named = {label: found for label in labels if own and (found := NamedClass.parse(label))}
    plain = [label for label in labels if label not in named]
    classes = map_labels(traits, plain, own) if plain else {}
    if not named:
        return classes
    numbered = all(found.among == traits.num_classes for found in named.values())
    try:
        by_name = map_labels(traits, sorted({found.name for found in named.values()}), not numbered)
    except InputError:
        if not numbered:
            raise
        return classes | {label: found.number for label, found in named.items()}
    return classes | {label: by_name[found.name] for label, found in named.items() if by_name}


def check_labels(victim: Victim, photos: Iterable[tuple[Pixels, int]], most: int) -> None:
    """Raises if the victim knows these photos, but as other classes than their labels say.

    A victim that is merely weak disagrees too, and passes: its answers follow no pattern.
    """
    labels, predictions, confidences = [], [], []
    for batch in batched(photos, victim.batch_size):
        images = to_unit(stack((pixels for pixels, _ in batch), victim.device))
        best = victim.in_batches(victim.fp32_network, images).softmax(1).max(1)
        labels += [label for _, label in batch]
        predictions += best.indices.tolist()
        confidences += best.values.tolist()
        if np.equal(labels, predictions).sum() > RARELY * most:
            return
    count = victim.traits.num_classes
    if len(labels) >= FEWEST and (
        cause := diagnosis(np.array(labels), np.array(predictions), np.mean(confidences), count)
    ):
        hits = np.equal(labels, predictions).sum()
        raise InputError(
            f"The victim agrees with {hits} of {len(labels)} labels{cause}, {OTHERWISE}."
        )


def diagnosis(
    labels: NDArray[np.int64], predictions: NDArray[np.int64], confidence: float, classes: int
) -> str | None:
    hits, by_chance = (labels == predictions).sum(), (labels[:, None] == predictions).mean(1).sum()
    if hits > min(RARELY * len(labels), by_chance + 2):
        return None
    if (
        classes > 2
        and (shifted := (labels - 1 == predictions).sum()) >= len(labels) / 3 + by_chance
    ):
        return f", but with {shifted} if they count from 1; subtract 1 from each"
    others = ~np.eye(len(labels), dtype=bool)
    alike, answered_alike = (labels[:, None] == labels), (predictions[:, None] == predictions)
    consistent = (
        (alike & others).sum() >= 2 * FEWEST
        and not alike.all()
        and answered_alike[alike & others].mean() - answered_alike[~alike].mean() >= 0.5
    )
    # With few photos of each class there is no pattern to see. An untrained network is unsure,
    # or gives nearly every photo one class.
    varied = max(Counter(predictions.tolist()).values()) <= len(labels) / 3
    if consistent or (classes >= FEWEST and varied and confidence >= 0.25):
        return ", so they seem to number the classes in another order; use names or WordNet IDs"
    return None
