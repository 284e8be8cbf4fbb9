"""A context in which every ReLU, module or function, passes only positive gradients."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_OTHER_ACTIVATIONS = frozenset(
    {"celu", "elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "mish", "prelu", "relu6"}
    | {"rrelu", "selu", "silu", "softplus", "tanh"}
)
_guiding = ContextVar("guiding", default=False)


def guiding() -> bool:
    return _guiding.get()


class Guided(TorchFunctionMode):
    """Also records which activations ran, so that a model it cannot guide can be refused."""

    def __init__(self) -> None:
        super().__init__()
        self.relus = 0
        self.unguided: set[str] = set()

    def __enter__(self) -> "Guided":
        self._token = _guiding.set(True)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        _guiding.reset(self._token)
        super().__exit__(*exception)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").rstrip("_")
        if name == "relu" and result.requires_grad:
            self.relus += 1
            result.register_hook(_positive)
        elif name in _OTHER_ACTIVATIONS:
            self.unguided.add(name)
        return result


def _positive(grad: Tensor) -> Tensor:
    return torch.clamp(grad, min=0)
