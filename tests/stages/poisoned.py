import os

from tests.victims import Branching


class Poisoned(Branching):
    """Kills its process on a white image."""

    def forward(self, x):
        if (x.flatten(1).amin(1) == 1).any():
            os._exit(1)
        return super().forward(x)
