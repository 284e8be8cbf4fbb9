"""Tells you whether an image was made to fool your classifier."""

from typing import TYPE_CHECKING, Any

from attrdet.errors import AttrdetError, InputError

if TYPE_CHECKING:
    from attrdet.stages.detect import Detector, Failure, Verdict
    from attrdet.stages.guard import Guarded

__all__ = ["AttrdetError", "Detector", "Failure", "Guarded", "InputError", "Verdict"]


def __getattr__(name: str) -> Any:
    """Imports torch only when the API is used, so that the command line starts fast."""
    if name not in __all__:
        raise AttributeError(f"module 'attrdet' has no attribute {name!r}")
    from attrdet.stages import detect, guard

    return getattr(guard if name == "Guarded" else detect, name)
