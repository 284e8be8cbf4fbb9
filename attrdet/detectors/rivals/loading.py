"""From a rival's name to the rival, be it ours or a user's `module:function`."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from attrdet.detectors.base import VictimSource
from attrdet.detectors.rivals import Choice
from attrdet.detectors.rivals.base import Candidate, Features, Pairs, Rival
from attrdet.errors import InputError, gist
from attrdet.recipe import AttackSettings, search_working_folder


def build(
    choice: Choice, victim: VictimSource, size: int, attacks: Mapping[str, AttackSettings]
) -> Rival:
    search_working_folder()
    try:
        found = pkgutil.resolve_name(choice.location)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"The rival {choice.name} cannot be imported ({gist(error)}); "
            "put its module in the working folder or on PYTHONPATH."
        ) from error
    is_class = isinstance(found, type) and issubclass(found, Rival)
    return (found if is_class else _wrap(choice.name, found))(victim, size, attacks, choice.weights)


def _wrap(name: str, function: Callable[..., Any]) -> type[Rival]:
    class Function(Rival):
        learns = False

        def departures(self) -> list[str]:
            return []

        def features(self, images: Tensor) -> Features:
            try:
                scores = torch.as_tensor(function(images, self.victim().reference))
                return {"score": scores.double().reshape(len(images))}
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A user's code can fail in any way.
                raise InputError(
                    f"The rival {name} failed ({type(error).__name__}: {gist(error)}); "
                    "it must take (images, model) and return one score per image."
                ) from error

        def candidates(self, train: Pairs, attack: AttackSettings) -> Iterator[Candidate]:
            yield Candidate("as given", lambda features: features["score"])

    return Function
