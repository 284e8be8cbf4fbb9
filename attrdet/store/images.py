"""Image files to and from 3×H×W arrays of bytes."""

import hashlib
import io
import struct
import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from attrdet.errors import AttrdetError, InputError, gist
from attrdet.store.folder import Folder
from attrdet.store.names import is_uri

Pixels = NDArray[np.uint8]

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"),
    *(".tif", ".tiff", ".webp"),
)
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
MAX_PIXELS = 80_000_000
TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow remarks on odd tags and palettes. `catch_warnings` is not safe in the threads that decode.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


class UnreadableImage(InputError):
    pass


@dataclass(frozen=True)
class Photo:
    pixels: Pixels  # At the victim's input size.
    size: tuple[int, int]  # The upright file's width and height.
    colour: bool
    digest: str  # Of the decoded photo, so that copies under other names or formats share it.


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read_photo(source: IO[bytes] | str | Image.Image, size: int, interpolation: str) -> Photo:
    """The whole photo, upright and squeezed to size×size. One of that size is left as it is."""
    try:
        if isinstance(source, Image.Image):
            return _convert(source, size, interpolation)
        with _opened(source) as file, Image.open(file, formats=FORMATS) as image:
            return _convert(image, size, interpolation)
    except (AttrdetError, MemoryError):  # The storage's or the machine's fault, not the photo's.
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage("not an image in a known format") from error
    except Exception as error:  # Pillow's decoders raise all kinds on a damaged file.
        raise UnreadableImage(getattr(error, "strerror", None) or gist(error)) from error


def _opened(source: IO[bytes] | str) -> AbstractContextManager[IO[bytes] | str]:
    if isinstance(source, str) and is_uri(source):
        folder, name = Folder.holding(source)
        return folder.stream(name)
    return nullcontext(source)


def _convert(image: Image.Image, size: int, interpolation: str) -> Photo:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(TOO_LARGE)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range")
    colour = Image.getmodebase(image.mode) != "L"
    bits = min(16, *getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,)))
    image.load()  # Which turns a TIFF upright, and removes its tag.
    if (turn := _turn(image)) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it.
        levels = np.asarray(image) >> (bits - 8)
        if levels.min() < 0 or levels.max() > 255:
            raise ValueError("signed and 32-bit pixels have no fixed range")
        image = Image.fromarray(levels.astype(np.uint8))
    # Alpha and colour profiles are ignored, as classifiers' own loaders ignore them: an attack
    # under transparent pixels would reach the victim, so it has to reach the detector.
    image = image.convert("RGB")
    digest = hashlib.sha256(image.tobytes()).hexdigest()[:32]
    resized = image.resize((size, size), Image.Resampling[interpolation.upper()])
    return Photo(to_array(resized), image.size, colour, digest)


def _turn(image: Image.Image) -> Image.Transpose | None:
    """ImageOps.exif_transpose also rewrites the other tags, and fails on those of some cameras."""
    try:
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # Damaged tags; the pixels are sound.
        return None


def to_array(image: Image.Image) -> Pixels:
    return np.asarray(image).transpose(2, 0, 1)


def to_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(pixels.transpose(1, 2, 0)))


def encode_png(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    to_image(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def decode_png(data: bytes) -> Pixels:
    return to_array(Image.open(io.BytesIO(data), formats=["PNG"]))
