"""From labels as people write them to the victim's class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from attrdet.errors import InputError
from attrdet.victim.loading import Traits


def map_labels(traits: Traits, labels: Sequence[str], from_folders: bool) -> dict[str, int]:
    """Empty for folders that are not classes at all, such as albums."""
    known = _vocabulary(traits)
    matches = {label: known.get(_key(label), set()) for label in labels}
    unknown = [label for label, found in matches.items() if not found]
    if from_folders and len(unknown) == len(labels):
        if len(labels) == traits.num_classes and not traits.class_names:
            return {label: index for index, label in enumerate(sorted(labels))}  # As ImageFolder.
        return {}
    advice = "; fix it, or pass --labels FILE or --labels none." if from_folders else "; fix it."
    what = "folder or label" if from_folders else "label"
    if set(map(_key, unknown)) == {str(traits.num_classes)} and "0" not in map(_key, labels):
        raise InputError(
            f"The labels seem to count from 1, as the victim's classes end at "
            f"{traits.num_classes - 1} and one is {unknown[0]!r}; subtract 1 from each."
        )
    if unknown:
        raise InputError(
            f"The {what} {unknown[0]!r} is no index (0 to {traits.num_classes - 1}), WordNet ID "
            f"or name of one of the victim's classes{advice}"
        )
    for label, found in matches.items():
        if len(found) > 1:
            raise InputError(f"The {what} {label!r} could be any class of {sorted(found)}{advice}")
    return {label: min(found) for label, found in matches.items()}


def _vocabulary(traits: Traits) -> dict[str, set[int]]:
    names = [[name] for name in traits.class_names]
    synonyms: list[list[str]] = []
    if not names:
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if subset := infer_imagenet_subset({"num_classes": traits.num_classes}):
            info = ImageNetInfo(subset)
            lemmas = [info.index_to_description(i) for i in range(traits.num_classes)]
            synonyms = [lemma.split(",") for lemma in lemmas]
            names = [
                [wordnet_id, lemma, lemma.split(",")[0]]
                for wordnet_id, lemma in zip(info.label_names(), lemmas, strict=True)
            ]
    vocabulary: dict[str, set[int]] = {}
    indices = [[str(index)] for index in range(traits.num_classes)]
    for spellings in (synonyms, indices, names):  # A later kind of spelling wins.
        found = defaultdict(set)
        for index, words in enumerate(spellings):
            for word in words:
                found[_key(word)].add(index)
        vocabulary |= found
    return vocabulary


def _key(label: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", label).replace("_", " ").split()).casefold()
    # pandas writes 7 as 7.0, and NumPy as 7.000e+00.
    if re.fullmatch(r"\d{1,9}(\.\d+(e\+0\d)?)?", text) and float(text).is_integer():
        return str(int(float(text)))
    return text
