"""What `generate` does about damage, full disks and photos that crash it."""

import errno
import os
import pickle
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from attrdet.errors import AttrdetError, InputError
from attrdet.stages.generate import TRIAL_AFTER, ShardMaker
from attrdet.stages.status import status_of
from attrdet.stages.syllabus import plan_training
from attrdet.store.folder import Folder, StorageError
from attrdet.store.plan import shards_of
from attrdet.store.receipt import Receipt
from attrdet.store.run import ATTEMPTS, Run
from tests.helpers import CPU, generate_here, quick_recipe, rows_of, write_photos

RECIPE = quick_recipe(attacks=["pgd-linf"], precision="fp32")


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    generate_here(photos, out := tmp_path_factory.mktemp("unbroken"), RECIPE, limit=12)
    return out


def test_one_flipped_bit_is_refused_by_name_and_rebuilt(photos, unbroken, tmp_path):
    copy = shutil.copytree(unbroken, tmp_path / "run")
    data = bytearray((shard := copy / "data/shard-00001.parquet").read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(AttrdetError, match=r"shard-00001\.parquet is damaged"):
        plan_training(Run(Folder.at(copy)), RECIPE)
    assert generate_here(photos, copy, RECIPE, limit=12).pending == [1]
    assert rows_of(copy) == rows_of(unbroken)


def test_a_full_disk_loses_nothing(photos, unbroken, tmp_path, monkeypatch):
    def fsync(file):
        if os.fstat(file).st_size > 5000 and (tmp_path / "receipts").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="is full"):
        patch.setattr(os, "fsync", fsync)
        generate_here(photos, tmp_path, RECIPE, limit=12)
    assert not any((tmp_path / ".drafts").iterdir())
    assert generate_here(photos, tmp_path, RECIPE, limit=12).pending == [1, 2]
    assert rows_of(tmp_path) == rows_of(unbroken)


def test_a_worker_of_an_earlier_start_cannot_slip_its_shard_in(photos, tmp_path):
    old = generate_here(photos, tmp_path, quick_recipe(selection={"max_subject": 0.001}), limit=4)
    survivor = ShardMaker(old.images, old.run.folder, old.recipe, CPU)
    assert survivor.run.manifest
    rows = generate_here(photos, tmp_path, RECIPE, limit=4) and rows_of(tmp_path)
    with pytest.raises(InputError, match="afresh"):
        list(survivor.work(next(shards_of(old.plan, [0]))))
    assert rows_of(tmp_path) == rows
    survivor.run.publish(0, None, Receipt(photos=4))  # As if it had looked just before.
    assert generate_here(photos, tmp_path, RECIPE, limit=4).pending == [0]
    assert rows_of(tmp_path) == rows


def test_added_and_repaired_photos_redo_nothing_else(tmp_path):
    photos, out = write_photos(tmp_path / "photos", 8), tmp_path / "run"
    (photos / "007.png").write_bytes(b"broken")
    first = generate_here(photos, out, RECIPE)
    (broken,) = (i for i, receipt in first.run.receipts().items() if receipt.unreadable)
    assert generate_here(photos, out, RECIPE).pending == []
    second = generate_here(write_photos(photos, 10), out, RECIPE)
    assert second.pending == [broken, 2]
    assert status_of(second.run)["kept"] == 10
    Image.new("RGB", (9, 9)).save(photos / "000.png")
    with pytest.raises(InputError, match=r"000\.png had other contents"):
        generate_here(photos, out, RECIPE)


def test_the_photo_that_crashes_workers_is_named_and_skipped(tmp_path):
    photos, out = write_photos(tmp_path / "photos", 2), tmp_path / "run"
    recipe = RECIPE.changed({"victim": "tests.stages.poisoned:Poisoned"})
    generate_here(photos, out, recipe)
    Image.new("RGB", (32, 32), "white").save(photos / "white.png")
    Image.new("RGB", (32, 32), "red").save(photos / "red.png")
    (out / ATTEMPTS / "1").write_text(str(TRIAL_AFTER))  # As left by workers that died.
    status = status_of(generate_here(photos, out, recipe).run)
    assert status["kept"] == 3
    assert list(status["unreadable"]) == ["white.png"]
    assert "crashes" in status["unreadable"]["white.png"]


def test_a_shard_with_pickles_is_not_read(unbroken, tmp_path):
    class Pickled(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.binary(), "tests.pickled")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, kind, data):
            return cls()

    copy = shutil.copytree(unbroken, tmp_path / "run")
    pa.register_extension_type(Pickled())
    column = Pickled().wrap_array(pa.array([pickle.dumps(1)]))
    pq.write_table(pa.table({"source": column}), copy / "data/shard-00000.parquet")
    with pytest.raises(InputError, match="not attrdet's"):
        Run(Folder.at(copy)).open_shard(0)
