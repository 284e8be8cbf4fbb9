"""The commands and the Python API, with an embedded Ray."""

import ipaddress
import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from attrdet import Detector, Guarded, InputError
from attrdet.detectors.harmless import change_harmlessly
from attrdet.farm.embedded import SETTINGS
from attrdet.seeds import derive
from attrdet.store.folder import Folder
from attrdet.store.images import read_photo, to_image
from attrdet.store.run import Run
from tests import victims
from tests.helpers import TINY, as_pixels, attrdet, rows_of, start, write_photos


def addresses_in_use(process):
    """Those that the process tree listens on or is connected to, until it ends."""
    found, deadline = set(), time.monotonic() + 500
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.Error):
            tree = {process.pid, *(p.pid for p in psutil.Process(process.pid).children(True))}
            for socket in psutil.net_connections("tcp"):
                if socket.pid in tree and (socket.status == "LISTEN" or socket.raddr):
                    found.add((socket.raddr or socket.laddr).ip.removeprefix("::ffff:"))
        time.sleep(0.5)
    return found


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_photos(folder / "photos", 80)
    (folder / "home").mkdir()
    (folder / "attrdet.toml").write_text(f'images = "photos"\nout = "run"\nvictim = "{TINY}"\n')
    with pytest.MonkeyPatch.context() as patch:
        for name in SETTINGS:  # The command has to apply them itself.
            patch.delenv(name)
        process = start("run", "--workers", 2, cwd=folder, env={"HOME": str(folder / "home")})
    addresses = addresses_in_use(process)
    process.kill()
    out, err = process.communicate()
    assert process.returncode == 0, err
    return SimpleNamespace(folder=folder, run=folder / "run", out=out, err=err, addresses=addresses)


@pytest.fixture(scope="module")
def tested(done):
    """The test split's rows, each with its image as a file and its score from `evaluate`."""
    scored = pq.read_table(done.run / "report/scores.parquet").to_pylist()
    scores = {(row["source"], row["attack"]): row["score"] for row in scored}
    rows = [row for row in rows_of(done.run) if (row["source"], row["attack"]) in scores]
    for index, row in enumerate(rows):
        row["path"], row["score"] = (
            done.folder / f"{index}.png",
            scores[row["source"], row["attack"]],
        )
        row["path"].write_bytes(row["image"]["bytes"])
    assert {row["split"] for row in rows} == {"test"}
    return rows


def test_run_reports_each_stage(done):
    assert "Ray dashboard: http://127.0.0.1:" in done.err
    assert "photos/s" in done.err
    for text in ("Kept 80 of 80 photos", "Table I:", "Table II:"):
        assert text in done.out
    results = json.loads((done.run / "report/metrics.json").read_text())["results"]
    attacks = [result["attack"] for result in results]
    assert attacks == ["mix-linf", "mix-l2", "mix-coarse", "mix-patch"]
    assert min(result["auroc"] for result in results) > 0.7


def test_embedded_ray_stays_on_loopback_and_out_of_the_home_folder(done):
    assert done.addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in done.addresses)
    assert not list((done.folder / "home").glob("*ray*"))


def test_status_and_a_rerun_need_no_ray(done):
    status = json.loads(attrdet("status", "--json", cwd=done.folder)[0])
    assert (status["complete"], status["kept"], status["detectors"]) == (True, 80, ["default"])
    for command in ("generate", "train"):
        _, err = attrdet(command, cwd=done.folder)
        assert "already" in err
        assert "Ray" not in err


def test_detect_agrees_with_evaluate_and_survives_a_broken_file(done, tested):
    (done.folder / "broken.png").write_text("no image")
    paths = ["broken.png", *(row["path"] for row in tested)]
    out, _ = attrdet("detect", *paths, "--json", cwd=done.folder, code=1)
    broken, *verdicts = map(json.loads, out.splitlines())
    assert set(broken) == {"path", "error"}
    for verdict, row in zip(verdicts, tested, strict=True):
        assert set(verdict) >= {"path", "attacked", "score", "predicted_class", "box"}
        assert verdict["predicted_class"] == row["predicted_class"]
        assert verdict["score"] == pytest.approx(row["score"], abs=0.3)


def test_fail_on_attack(done, tested):
    worst = max(tested, key=lambda row: row["score"])["path"]
    assert "ATTACKED" in attrdet("detect", worst, "--fail-on-attack", cwd=done.folder, code=3)[0]


def test_the_python_api(done, tested):
    detector = Detector(done.run, victim=victims.tiny())
    paths = [row["path"] for row in tested[:3]]
    images = [Image.open(path) for path in paths]
    expected = [verdict.score for verdict in detector(paths)]
    with torch.inference_mode():
        for batch in (images, as_pixels(images), as_pixels(images) / 255):
            assert [verdict.score for verdict in detector(batch)] == expected
    with pytest.raises(InputError, match="unnormalised"):
        detector(as_pixels(images).float())
    with pytest.raises(InputError, match=r"missing\.png"):
        detector("missing.png")


def test_a_detector_keeps_to_its_victim_and_imports_no_code_unasked(done):
    with pytest.raises(InputError, match="weights are not those"):
        Detector(done.run, victim=victims.other())
    with pytest.raises(InputError, match="Python code"):
        Detector(done.run)


def test_a_damaged_or_newer_detector_is_refused(done, tmp_path):
    folder = shutil.copytree(done.run / "detectors/default", tmp_path / "copy")
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="copy the detector again"):
        Detector(folder, TINY)
    (folder / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer attrdet"):
        Detector(folder, TINY)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "No photos were named"),
        (["generate", "."], "No photos found"),
        (["generate", "nowhere"], "not a folder"),
        (["run", ".", "--attack", "pgd"], "Unknown attack"),
        (["generate", ".", "--workers", "0"], "workers"),
        (["train"], "not a run"),
        (["detect", "a.png", "--explain", "s3://key:secret@bucket"], "local folder"),
    ],
)
def test_a_mistake_ends_in_one_line(tmp_path, arguments, message):
    out, err = attrdet(*arguments, cwd=tmp_path, code=2)
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


@pytest.mark.parametrize(
    ("module", "absent"), [("attrdet.cli", {"torch", "ray"}), ("attrdet.stages.detect", {"ray"})]
)
def test_imports_stay_light(module, absent):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not absent.intersection(loaded)


def test_two_commands_cannot_write_to_one_run(done):
    with Run(Folder.at(done.run)).locked():
        assert "Another command" in attrdet("generate", cwd=done.folder, code=1)[1]


def test_training_says_which_false_alarm_rate_its_photos_support(done):
    assert "not 0.50%, which takes 199" in done.out


def test_calibrate(done, tmp_path):
    options = ("--false-alarms", 0.25, "--out", tmp_path)
    (broken := done.folder / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    out, err = attrdet("calibrate", "photos", broken, *options, cwd=done.folder)
    assert "cut.jpg" in err
    assert "25.00% false alarms on 80 benign photos" in out
    detector, files = Detector(tmp_path, TINY), sorted((done.folder / "photos").iterdir())
    traits = detector.victim.traits
    photos = [read_photo(str(file), traits.size, traits.interpolation) for file in files]
    copies = (
        to_image(change_harmlessly(photo.pixels, derive(photo.digest), copy))
        for photo in photos
        for copy in range(3)
    )
    clean, changed = (sorted(v.score for v in detector(each)) for each in (files, copies))
    # A quarter of the 80 photos may reach the threshold, and half of their 240 copies.
    assert detector.config.threshold == pytest.approx(max(clean[-20], changed[-120]), abs=1e-3)


def test_a_few_photos_never_lower_the_threshold(done, pixels):
    detector = Detector(done.run, TINY)
    detector.config.threshold = 1e3
    assert detector.calibrate(pixels).supported > 0.005
    assert detector.config.threshold == 1e3


def test_saving_spares_another_models_weights(done, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"mine")
    with pytest.raises(InputError, match="another model"):
        Detector(done.run, TINY).save(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == b"mine"


def test_a_callers_autocast_changes_no_verdict(done, pixels):
    detector = Detector(done.run, TINY, device="cpu")
    with torch.autocast("cpu"):
        inside = detector(pixels)
        assert detector.explain(pixels[0]).width == 896
    assert inside == detector(pixels)


def test_a_guard_classifies_the_image_that_it_judged(done, pixels):
    model = Guarded(victims.tiny(), done.run)
    assert torch.equal(model((pixels - 0.49).clamp(min=0) / 255)[0], model(pixels)[0])
    with pytest.raises(InputError, match="N×3×32×32"):
        model([pixels])


def test_a_bare_train_keeps_the_last_settings(done, tmp_path):
    run = shutil.copytree(done.run, tmp_path / "run")
    (tmp_path / "short.toml").write_text("[training]\nepochs = 1")
    options = (run, "--victim", TINY, "--workers", 1)
    assert "trained anew" in attrdet("train", *options, "--recipe", tmp_path / "short.toml")[1]
    assert "already" in attrdet("train", *options)[1]


def test_a_guarded_classifier(done, pixels):
    model = victims.tiny().train()
    logits, verdicts = Guarded(model, done.run)(pixels / 255)
    assert model.training  # The user's own module is left as it was.
    torch.testing.assert_close(logits, model.eval()(pixels / 255), atol=1e-4, rtol=1e-4)
    assert [verdict.predicted_class for verdict in verdicts] == logits.argmax(1).tolist()
