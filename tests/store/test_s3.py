import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from attrdet.cli import judging
from attrdet.cli.options import Options
from attrdet.detectors.config import read_config
from attrdet.errors import AttrdetError, InputError
from attrdet.stages.generate import ShardMaker
from attrdet.stages.planning import plan_work
from attrdet.stages.ranks import Ranks
from attrdet.stages.score import ShardScorer
from attrdet.stages.status import status_of
from attrdet.stages.syllabus import plan_training
from attrdet.stages.train import train_detectors
from attrdet.store import lease
from attrdet.store.folder import Folder, StorageError
from attrdet.store.plan import shards_of
from attrdet.store.run import Run
from tests.archives import write_parquet, write_tar
from tests.helpers import CPU, ROOT, TINY, generate_here, quick_recipe, rows_of, write_photos
from tests.s3 import NO_METADATA, s3_server


@pytest.fixture(scope="module")
def server():
    with s3_server() as server:
        yield server


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)


def stored_rows(run):
    shards = [index for index, receipt in run.complete_receipts().items() if receipt.size]
    return [row for i in shards for row in pq.ParquetFile(run.open_shard(i)).read().to_pylist()]


def test_a_run_on_s3_equals_one_on_disk_and_holds_no_credentials(server, tmp_path, capfd):
    photos = write_photos(tmp_path / "photos", 6)
    (photos / "005.png").rename(photos / "猫 #5 100%.PNG")
    (photos / "l.csv").write_text(
        "file,label\n" + "".join(f"{f.name},1\n" for f in photos.iterdir())
    )
    server.upload(photos, "same/photos")
    images, out = server.full_uri("same/photos"), server.full_uri("same/run")
    labels = server.full_uri("same/photos/l.csv")
    work = generate_here(images, out, quick_recipe(), labels=labels)
    generate_here(photos, tmp_path / "run", quick_recipe(), labels=str(photos / "l.csv"))
    assert stored_rows(work.run) == rows_of(tmp_path / "run")
    assert not generate_here(images, out, quick_recipe(), labels=labels).pending

    with pytest.raises(InputError, match="file s3://attrdet/same/no") as missing:
        generate_here(images, out, quick_recipe(), labels=server.full_uri("same/no.csv"))
    folder = work.run.folder
    texts = [repr(work), str(status_of(work.run)), str(missing.value), *capfd.readouterr()]
    everything = "".join(texts).encode() + b"".join(folder.read(name) for name, _ in folder.walk())
    for secret in (server.key, *server.secret.split("/")):
        assert secret.encode() not in everything


def test_every_stage_reads_and_writes_s3(s3, photos, tmp_path, capfd):
    files = {file.name: file.read_bytes() for file in sorted(photos.iterdir())}
    names = list(files)
    write_tar(tmp_path / "a.tar", {name: files[name] for name in names[:20]})
    write_parquet(tmp_path / "b.parquet", [files[name] for name in names[20:]])
    recipe = quick_recipe(attacks=["pgd-linf"], training={"epochs": 1})
    run = generate_here(s3.upload(tmp_path, "packed"), s3.uri("trained"), recipe).run
    assert status_of(run)["kept"] == 40
    with run.locked():
        train_detectors(plan_training(run, recipe, TINY), Ranks(CPU), lambda *_: None, None)
    tasks = [("default", index) for index in run.complete_receipts()]
    scorer = ShardScorer(run, TINY, CPU)
    assert any(rows for task in tasks for rows in scorer.work(task))

    write_photos(tmp_path / "new", 2)
    s3.upload(tmp_path / "new", "new")
    options = Options(detector=s3.full_uri("trained"), victim=TINY)
    capfd.readouterr()
    judging.calibrate(options, [s3.full_uri("new"), s3.full_uri("new//none.png")], None)
    assert read_config(run.detector("default")).calibration.photos == 2
    paths = [s3.full_uri("new"), s3.full_uri("new/none.png"), str(tmp_path / "new/000.png")]
    assert judging.detect(options, paths, True, False, None)[1] == 1
    out, err = capfd.readouterr()
    first, _, absent, local = map(json.loads, out.splitlines()[1:])
    assert first["path"] == "s3://attrdet/new/000.png"
    assert first["score"] == pytest.approx(local["score"], abs=0.05)
    assert "error" in absent
    assert s3.key not in out + err


def test_a_worker_needs_no_settings_of_its_own(s3):
    folder = Folder.at(s3.uri("pickled"))
    folder.write("a.txt", b"hello")
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).read('a.txt'))"
    env = {name: value for name, value in os.environ.items() if name not in s3.env} | NO_METADATA
    command = [sys.executable, "-c", code]
    assert b"hello" in subprocess.check_output(
        command, input=pickle.dumps(folder), env=env, cwd=ROOT
    )


def test_wrong_credentials_are_named_but_not_shown(server):
    wrong = replace(server, secret="very/wrong")
    folder = Folder.at(wrong.full_uri("anything"))
    for action in (folder.is_folder, folder.entries, lambda: folder.read("a.png")):
        with pytest.raises(StorageError, match="credentials") as error:
            action()
        assert "wrong" not in str(error.value)
        assert server.key not in str(error.value)


@pytest.mark.parametrize("uri", ["s3://k:hush", "s3://k:hush@b/c?x=hush", "s4://k:hush@b/c"])
def test_a_bad_uri_is_not_quoted(uri):
    with pytest.raises(InputError) as error:
        Folder.at(uri)
    assert "hush" not in str(error.value)


def test_a_second_driver_is_refused(s3, short_leases):
    first, second = (Run(Folder.at(s3.uri("two"))) for _ in range(2))
    with first.locked():
        with pytest.raises(AttrdetError, match="Another command is writing"), second.locked():
            pass
        first.folder.write("a", b"first")
    with second.locked():
        assert second.folder.read("a") == b"first"


def test_a_silent_driver_loses_the_run_and_can_write_no_more(s3, monkeypatch):
    first, second = (Run(Folder.at(s3.uri("silent"))) for _ in range(2))
    monkeypatch.setattr(lease, "BEAT_SECONDS", 1000)
    with first.locked():
        workers = pickle.loads(pickle.dumps(first.folder / "data"))
        monkeypatch.setattr(lease, "LEASE_SECONDS", 0)
        with second.locked():
            second.folder.write("data/a", b"second")
            with pytest.raises(AttrdetError, match="taken over"):
                workers.write("a", b"first")
    assert second.folder.read("data/a") == b"second"


def test_an_outage_is_no_unreadable_photo(s3, tmp_path):
    """Last, because it ends the server."""
    images = Folder.at(s3.upload(write_photos(tmp_path / "photos", 2), "outage"))
    work = plan_work(images, Run(Folder.at(tmp_path / "run")), quick_recipe())
    maker = ShardMaker(images, work.run.folder, work.recipe, CPU)
    work.commit(maker.describe(work.labels, work.from_folders))
    s3.kill()
    with pytest.raises(StorageError, match=r"NETWORK_CONNECTION.*reachable"):
        list(maker.work(next(shards_of(work.plan, [0]))))
    assert not work.run.receipts()
