"""SpectralDefense (Harder et al.): logistic regression on an image's Fourier magnitudes."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from attrdet.detectors.rivals.base import Candidate, Features, Pairs, Rival
from attrdet.detectors.rivals.fitting import REGRESSION, regressions
from attrdet.recipe import AttackSettings

BANDS = (56, 14)  # Along the spectrum's full axis; the other axis has half as many.


class Spectral(Rival):
    def departures(self) -> list[str]:
        return [
            "It is the paper's black-box form, which reads the image alone.",
            f"It averages log magnitudes over {BANDS[0]} or {BANDS[1]} bands a side, "
            "where the paper keeps each raw magnitude.",
            "It uses brightness and two colour differences if that validates better than RGB.",
            REGRESSION,
        ]

    def features(self, images: Tensor) -> Features:
        red, green, blue = images.unbind(1)
        opponent = torch.stack([images.mean(1), red - green, blue - green], dim=1)
        return {"RGB": _spectrum(images), "colour differences": _spectrum(opponent)}

    def candidates(self, train: Pairs, attack: AttackSettings) -> Iterator[Candidate]:
        def view(colours: str, bands: int, features: Features) -> Tensor:
            return _pool(features[colours].float(), bands)

        for colours, bands in product(sorted(train.benign), BANDS):
            yield from regressions(
                f"{colours}, {bands} bands", partial(view, colours, bands), train
            )


def _spectrum(images: Tensor) -> Tensor:
    magnitudes = torch.fft.rfft2(255 * images, norm="ortho").abs()
    return _pool((magnitudes + 0.1).log(), BANDS[0]).half()  # Rounding to 8 bits leaves about 0.3.


def _pool(spectrum: Tensor, bands: int) -> Tensor:
    bands = min(bands, spectrum.shape[2])
    return F.adaptive_avg_pool2d(spectrum, (bands, bands // 2))
