"""Changes that people make to photos with no classifier in mind."""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

from attrdet.store.images import Pixels, to_array, to_image


def noise(image: Image.Image, random: Generator) -> Image.Image:
    pixels = np.asarray(image)
    grain = random.normal(size=pixels.shape)
    grain = np.sign(grain) if random.random() < 0.3 else grain
    noisy = pixels + grain * 2 ** random.uniform(0, 4)
    return Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))


def jpeg(image: Image.Image, random: Generator) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(random.integers(30, 96)))
    return Image.open(file)


def blur(image: Image.Image, random: Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.4, 2)))


def rescale(image: Image.Image, random: Generator) -> Image.Image:
    side = round(image.width * 2 ** random.uniform(-1, 1))
    there, back = map(Image.Resampling, random.integers(4, size=2))
    return image.resize((side, side), there).resize(image.size, back)


def sticker(image: Image.Image, random: Generator) -> Image.Image:
    """A square of random colours, from flat to pure noise, or a small copy of the photo."""
    side = max(2, round(image.width * random.uniform(0.08, 0.25)))
    blocks = int(random.choice([1, 3, 8, side, side]))
    colours = Image.fromarray(random.integers(256, size=(blocks, blocks, 3), dtype=np.uint8))
    motif = image if random.random() < 0.3 else colours
    left, top = random.integers(image.width - side + 1, size=2).tolist()
    pasted = image.copy()
    pasted.paste(motif.resize((side, side), Image.Resampling.NEAREST), (left, top))
    return pasted


CHANGES: tuple[Callable[[Image.Image, Generator], Image.Image], ...] = (
    noise,
    jpeg,
    blur,
    rescale,
    sticker,
)


def change_harmlessly(pixels: Pixels, seed: int) -> Pixels:
    random = np.random.default_rng(seed)
    # Noise and stickers look most like attacks, so they come up twice as often.
    changes = (*CHANGES, noise, sticker)
    return to_array(changes[random.integers(len(changes))](to_image(pixels), random))
