"""Randomness that follows from what is being done, never from where or in which order."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager


def derive(*parts: str | int) -> int:
    """A 63-bit seed determined by `parts`."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators for a library that uses them, and restores them afterwards."""
    import numpy as np
    import torch

    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng():
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
