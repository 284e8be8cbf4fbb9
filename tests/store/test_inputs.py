import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from attrdet.errors import InputError
from attrdet.store import plan
from attrdet.store.images import UnreadableImage, encode_png, read_photo, to_array
from attrdet.store.labels import read_labels
from attrdet.store.photos import Entry
from tests.helpers import crops


def reread(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return read_photo(file, 32, "bilinear")


def test_the_same_photo_in_other_files():
    (photo,) = crops(1, 32)
    turned = Image.Exif()
    turned[0x0112] = 6
    for found in (
        reread(photo),
        reread(photo, "BMP"),
        reread(photo, "WEBP", lossless=True),
        reread(photo.convert("CMYK"), "TIFF"),
        reread(photo.convert("RGBA")),
        reread(photo.rotate(90), exif=turned),
        reread(photo.rotate(90), "TIFF", exif=turned),
    ):
        assert np.array_equal(found.pixels, to_array(photo))
        assert found.digest == reread(photo).digest


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "WEBP", "PNG"])
def test_every_orientation_is_turned_as_pillow_would(orientation, format):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    next(crops(1, 48)).crop((0, 0, 48, 32)).save(file, format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(file))
    found = read_photo(file, 32, "bilinear")
    assert (found.digest, found.size) == (reread(upright).digest, upright.size)


def test_alpha_profiles_and_damaged_tags_change_nothing():
    (photo,) = crops(1, 32)
    grey, palette = photo.convert("L"), photo.quantize(64)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for clean, found in (
        (photo, reread(Image.merge("RGBA", (*photo.split(), grey)))),
        (photo, reread(photo, icc_profile=profile)),
        (photo, reread(photo, icc_profile=b"nonsense")),
        (photo, reread(photo, exif=b"Exif\0\0nonsense")),
        (photo, reread(photo, "WEBP", lossless=True, exif=b"II*\0")),
        (grey, reread(Image.merge("LA", (grey, grey)))),
        (grey, reread(grey.convert("RGB"))),
        (palette.convert("RGB"), reread(palette, transparency=bytes(range(64)))),
        (palette.convert("RGB"), reread(palette, "GIF", transparency=0)),
    ):
        assert found.digest == reread(clean).digest


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("RGB", "AVIF")])
def test_lossy_files_keep_their_colours(mode, format):
    (photo,) = crops(1, 32)
    found = reread(photo.convert(mode), format, quality=100)
    assert np.abs(found.pixels.astype(int) - to_array(photo)).mean() < 5


@pytest.mark.parametrize(("kind", "format"), [("<u2", "PNG"), (">u2", "TIFF"), ("<u2", "PPM")])
def test_16_bit_grey_is_scaled(kind, format):
    grey = next(crops(1, 32)).convert("L")
    deep = reread(Image.fromarray((np.asarray(grey, int) * 257).astype(kind)), format)
    assert deep.digest == reread(grey).digest
    assert not deep.colour


@pytest.mark.parametrize("value", [np.int32(-5), np.int32(2**20), np.float32(0.5)])
def test_pixels_without_a_range_are_refused(value):
    with pytest.raises(UnreadableImage, match="no fixed range"):
        reread(Image.fromarray(np.full((4, 4), value)), "TIFF")


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(side):
    png = bytearray(encode_png(np.zeros((3, 1, 1), np.uint8)))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    file = io.BytesIO(png + bytes(10**6))
    with pytest.raises(UnreadableImage, match="80 megapixels"):
        read_photo(file, 32, "bilinear")
    assert file.tell() < 1000


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na/é.png,3\nb.png,n01440764\n",
        "\ufeffMy labels;\r\n\r\nLabel; File \r\n3;a\\e\u0301.png\r\n;\r\nn01440764;./b.png\r\n",
        'id\tfile\tlabel\n1\t"a/é.png"\t3\n2\tb.png\tn01440764',
    ],
)
def test_labels_files(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_labels(str(tmp_path / "labels.csv")) == {"a/é.png": "3", "b.png": "n01440764"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,3", "no header"),
        ("file,label\na.png,3\na.png,4", "Line 3"),
        ("file,label\na.png", "Line 2"),
        ("file,label\na,b.png,3", "quotes"),
        pytest.param('file,label\n"' + "a.png,3\n" * 20_000, "unclosed", id="unclosed"),
    ],
)
def test_unclear_labels_files(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_labels(str(tmp_path / "labels.csv"))


def test_a_limit_samples_all_folders_and_can_be_raised():
    files = [Entry(f"{folder}/{n}.JPEG", folder, 1) for folder in "abcd" for n in range(50)]
    listing = plan.list_photos(files, None, own=True)
    empty = plan.PLAN.empty_table()
    first = plan.append(empty, plan.unplanned(empty, listing, 0, 30), 8)
    assert set(first["label"].to_pylist()) == set("abcd")
    second = plan.append(first, plan.unplanned(first, listing, 0, None), 8)
    assert second[:30].equals(first)
    shards = list(plan.shards_of(second, range(plan.count_shards(second))))
    assert sorted(entry for shard in shards for entry in shard.entries) == sorted(files)
    assert [len(shard.sources) for shard in shards[:5]] == [8, 8, 8, 6, 8]
