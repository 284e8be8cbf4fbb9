import io

import numpy as np
import pytest
from PIL import Image

from attrdet.errors import InputError
from attrdet.store import plan
from attrdet.store.images import UnreadableImage, read_photo, to_array
from attrdet.store.labels import read_labels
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


def test_16_bit_grey_is_scaled():
    grey = next(crops(1, 32)).convert("L")
    deep = reread(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    assert np.array_equal(deep.pixels, reread(grey).pixels)
    assert not deep.colour


def test_a_huge_image_is_refused():
    with pytest.raises(UnreadableImage, match="megapixels"):
        reread(Image.new("1", (10_000, 9_000)))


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
    ],
)
def test_unclear_labels_files(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_labels(str(tmp_path / "labels.csv"))


def test_a_limit_samples_all_folders_and_can_be_raised():
    files = [(f"{folder}/{n}.JPEG", 1) for folder in "abcd" for n in range(50)] + [("a/x.txt", 1)]
    listing = plan.list_photos(files, None, use_folders=True)
    empty = plan.PLAN.empty_table()
    first = plan.append(empty, plan.unplanned(empty, listing, 0, 30), 8)
    assert set(first["label"].to_pylist()) == set("abcd")
    second = plan.append(first, plan.unplanned(first, listing, 0, None), 8)
    assert second[:30].equals(first)
    shards = list(plan.shards_of(second, range(plan.count_shards(second))))
    assert sorted(s for shard in shards for s in shard.sources) == sorted(dict(files[:-1]))
    assert [len(shard.sources) for shard in shards[:5]] == [8, 8, 8, 6, 8]
