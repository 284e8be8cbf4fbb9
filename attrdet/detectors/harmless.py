"""Changes that people make to photos with no classifier in mind."""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageFilter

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
    blocks = int(random.choice([1, 3, 8, side // 2, side, side, side]))
    colours = random.integers(256, size=(blocks, blocks, 3), dtype=np.uint8)
    if random.random() < 0.4:  # As saturated as an adversarial patch.
        colours = colours // 128 * 255
    motif = image if random.random() < 0.25 else Image.fromarray(colours)
    left, top = random.integers(image.width - side + 1, size=2).tolist()
    pasted = image.copy()
    pasted.paste(motif.resize((side, side), Image.Resampling.NEAREST), (left, top))
    return pasted


def edit(image: Image.Image, random: Generator) -> Image.Image:
    """Sharpened, more vivid, darker or lighter, or dithered to a palette."""
    kind = random.integers(4)
    if kind == 0:
        return image.filter(ImageFilter.UnsharpMask(1, int(random.integers(50, 250)), 0))
    if kind == 1:
        return ImageEnhance.Color(image).enhance(random.uniform(1.3, 3))
    if kind == 2:
        return ImageEnhance.Brightness(image).enhance(2 ** random.uniform(-1.5, 1))
    return image.quantize(palette=image.quantize(int(random.integers(32, 257)))).convert("RGB")


CHANGES: tuple[Callable[[Image.Image, Generator], Image.Image], ...] = (
    noise,
    jpeg,
    blur,
    rescale,
    sticker,
    edit,
)


def change_harmlessly(pixels: Pixels, seed: int, copy: int) -> Pixels:
    """Of three copies in a row, one has noise and one a sticker: those look most like attacks."""
    random = np.random.default_rng([seed, copy])
    changes = ((jpeg, blur, rescale, edit), (noise,), (sticker,))[copy % 3]
    return to_array(changes[random.integers(len(changes))](to_image(pixels), random))
