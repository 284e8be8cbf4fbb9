import io
import os

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from attrdet.cli.judging import _files
from attrdet.stages.labelling import classes_of
from attrdet.stages.planning import plan_work
from attrdet.store.folder import Folder
from attrdet.store.images import UnreadableImage, encode_png, read_photo
from attrdet.store.photos import PhotoReader, find_photos
from attrdet.store.plan import shards_of
from attrdet.store.run import Run
from attrdet.store.span import Span
from tests.archives import write_parquet, write_tar
from tests.helpers import generate_here, quick_recipe, rows_of

PNGS = [
    encode_png(p) for p in np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype="u1")
]
NUMBERS = {read_photo(io.BytesIO(png), 32, "bilinear").digest: n for n, png in enumerate(PNGS)}


def contents(path):
    """Each source's label, with the number of its photo or why it has none."""
    entries = list(find_photos(Folder.at(path)))
    photos = [read() for read in PhotoReader(Folder.at(path), 32, "bilinear").readers(entries)]
    return {
        entry.source: (entry.label, str(p) if isinstance(p, UnreadableImage) else NUMBERS[p.digest])
        for entry, p in zip(entries, photos, strict=True)
    }


def test_a_folder_that_nobody_has_cleaned(tmp_path):
    latin = os.fsdecode(b"caf\xe9/\xff.png")
    good = ["a/png named.JPEG", "猫/写真 #1 100%.PNG", "a/שלום\n.png", latin]
    for name in [*good, ".hidden.png", "a/._1.png", ".git/1.png", "__MACOSX/a/1.png", "notes.txt"]:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(PNGS[0])
    (tmp_path / "in/a/loop").symlink_to(tmp_path / "in")
    (tmp_path / "in/a/up").symlink_to(tmp_path)
    (tmp_path / "in/self.png").symlink_to("self.png")
    (tmp_path / "in/link.png").symlink_to("a/png named.JPEG")
    (tmp_path / "in/half.png").write_bytes(PNGS[0][:1500])
    (tmp_path / "in/empty.jpg").touch()
    os.mkfifo(tmp_path / "in/pipe.png")

    run = generate_here(tmp_path / "in", tmp_path / "in/run", quick_recipe()).run
    kept = {row["source"] for row in rows_of(tmp_path / "in/run")}
    assert kept == {*good[:3], r"caf\xe9/\xff.png", "link.png"}
    unreadable = {name for receipt in run.receipts().values() for name in receipt.unreadable}
    assert unreadable == {"self.png", "half.png", "empty.jpg"}
    assert len(list(_files(str(tmp_path / "in")))) == 8
    assert read_photo(next(_files(str((tmp_path / "in" / latin).parent))), 32, "bilinear").colour
    (tmp_path / "in/run/picture.png").write_bytes(PNGS[1])
    assert not generate_here(tmp_path / "in", tmp_path / "in/run", quick_recipe()).pending


def test_tar_files(tmp_path):
    inner = write_tar(tmp_path / "n02.tar", {"b.JPEG": PNGS[1], "._b.JPEG": b"x", "c.txt": b""})
    write_tar(tmp_path / "all.tar", {"./a/é.png": PNGS[0], "n02.tar": inner.read_bytes()})
    write_tar(tmp_path / "0.tar", {"k.cls": b"7\n", "k.png": PNGS[2], "l.png": PNGS[3]})
    write_tar(tmp_path / "1.tar", {"m.png": PNGS[3]})
    assert contents(tmp_path) == {
        "n02.tar/b.JPEG": ("n02", 1),
        "all.tar/a/é.png": ("a", 0),
        "all.tar/n02.tar/b.JPEG": ("n02", 1),
        "0.tar/k.png": ("7", 2),
        "0.tar/l.png": ("", 3),
        "1.tar/m.png": ("", 3),
    }


def test_damaged_archives_are_named_and_keep_what_they_can(tmp_path):
    whole = write_tar(tmp_path / "0.tar", {"a.png": PNGS[0], "b.png": PNGS[1]}).read_bytes()
    second = whole.index(b"b.png")
    (tmp_path / "0.tar").write_bytes(whole[: second + 1000])
    (tmp_path / "1.tar").write_bytes(whole[:second] + b"x" * 512 + whole[second + 512 :])
    (tmp_path / "2.parquet").write_bytes(b"PAR1 and no more")
    data = bytearray(write_parquet(tmp_path / "3.parquet", PNGS[:2], group=1).read_bytes())
    data[4:24] = b"\xff" * 20
    (tmp_path / "3.parquet").write_bytes(data)
    damaged = ("", "a damaged or incomplete archive")
    assert contents(tmp_path) == {
        **dict.fromkeys(["0.tar", "1.tar", "2.parquet", "3.parquet/0/0.png"], damaged),
        **dict.fromkeys(["0.tar/a.png", "1.tar/a.png"], ("", 0)),
        "3.parquet/1/1.png": ("", 1),
    }


def test_a_data_set_that_hugging_face_wrote(tmp_path):
    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["tench", "goldfish"])}
    images = [{"bytes": PNGS[0], "path": None}, {"bytes": PNGS[1], "path": "x/b.png"}, None]
    rows = {"img": images, "label": [1, -1, 0]}
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(tmp_path / "a.parquet")
    pq.write_table(pa.table({"notes": ["no photo"]}), tmp_path / "metadata.parquet")
    assert contents(tmp_path) == {
        "a.parquet/0": ("1/2 goldfish", 0),
        "a.parquet/1/b.png": ("", 1),
        "a.parquet/2": ("0/2 tench", "a row without an image"),
    }


def test_a_data_sets_classes_go_by_name_and_else_by_number(resnet):
    def classes(*labels):
        return list(classes_of(resnet.traits, labels, True).values())

    assert classes("0/2 parachute", "1/2 n01440764") == [701, 0]
    assert classes("134/1000 crane", "517/1000 crane2") == [134, 517]
    assert classes("0/2 healthy", "1/2 rust") == []


@pytest.mark.parametrize("kind", ["tar", "one group", "many groups"])
def test_all_shards_together_read_an_archive_about_once(tmp_path, monkeypatch, kind):
    pngs = [PNGS[n % 4] + os.urandom(20_000) for n in range(200)]
    if kind == "tar":
        file = write_tar(tmp_path / "a.tar", {f"{n}/{n}.png": png for n, png in enumerate(pngs)})
    else:
        group = 7 if kind == "many groups" else None
        file = write_parquet(tmp_path / "a.parquet", pngs, list(range(200)), group=group)
    work = plan_work(Folder.at(tmp_path), Run(Folder.at(tmp_path / "run")), quick_recipe())
    sizes, take = [], Span._take

    def counted(self, most):
        sizes.append(len(data := take(self, most)))
        return data

    monkeypatch.setattr(Span, "_take", counted)
    reader = PhotoReader(work.images, 32, "bilinear")
    for shard in shards_of(work.plan, work.pending):
        found = [NUMBERS[read().digest] for read in reader.readers(shard.entries)]
        assert found == [int(entry.label) % 4 for entry in shard.entries]
    assert len(work.plan) == 200
    assert 0 < sum(sizes) < 1.2 * file.stat().st_size
