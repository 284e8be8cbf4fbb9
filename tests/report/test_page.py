import html
import json
import re
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import safetensors.torch

from attrdet.detectors import trained
from attrdet.detectors.calibration import Calibration
from attrdet.detectors.config import planned_detectors, read_config
from attrdet.recipe import Training
from attrdet.report import comparison, gallery
from attrdet.report.differences import differences
from attrdet.report.findings import Findings
from attrdet.report.metrics import measure
from attrdet.report.page import PAGE, write_page
from attrdet.report.stress import STRESS, Alarms, Stress, Trial
from attrdet.report.wording import percent
from attrdet.stages.evaluate import evaluate_in_process
from attrdet.store.folder import Folder
from attrdet.store.run import Run
from tests.helpers import CPU, ROOT, TINY, crops, generate_here, quick_recipe

HOSTILE = '"><img src=x onerror=alert(1)>{{7*7}}$\\frac$猫' + "W" * 80
OFFLINE = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
)


def at(folder):
    return Run(Folder.at(folder))


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    """An untrained detector that flags nothing, and two rivals."""
    photos, folder = tmp_path_factory.mktemp("photos"), tmp_path_factory.mktemp("run")
    for index, photo in enumerate(crops(36, 40)):
        photo.save(photos / f"{HOSTILE}{index}.png")
    generate_here(photos, folder, quick_recipe(), shard_size=18)
    run = at(folder)
    (config,) = planned_detectors(run.manifest)
    config.threshold, config.calibration = 1e6, Calibration.on([0] * 9, 0.005)
    weights = {k: v.contiguous() for k, v in trained.build(config, CPU).state_dict().items()}
    trained.save(run.detector("default"), config, safetensors.torch.save(weights))
    epochs = [{"epoch": n, "train_loss": 1 / n, "validation_loss": 2 / n} for n in (1, 2)]
    history = {"fingerprint": config.fingerprint, "epochs": epochs}
    run.folder.write("logs/default/history.json", json.dumps(history).encode())
    evaluate_in_process(run, TINY, CPU, "squeezing,patchguard++")
    return folder


@pytest.fixture
def folder(evaluated, tmp_path):
    return shutil.copytree(evaluated, tmp_path / "run")


def stress(folder, **changes):
    def trial(attack, budget, evaded, **more):
        return Trial(attack=attack, budget=budget, tried=50, fooled=40, evaded=evaded, **more)

    record = Stress(
        detector="default",
        weights_digest=read_config(at(folder).detector("default")).weights_digest,
        threshold=1e6,
        strict_threshold=1,
        surrogate="exact",
        unseen=[trial(HOSTILE, "", 20), Trial(attack="CW", skipped="s3://key:hun/ter2@bucket")],
        sweep=[Trial(attack=HOSTILE, eps=0.5, tried=50), trial(HOSTILE, "1/255", 1, eps=1)],
        adaptive=[trial("Orthogonal", "8/255", 10), trial("Orthogonal", "unbounded", 40)],
        harmless=[Alarms(kind=HOSTILE, images=50, flagged=5)],
    )
    (folder / STRESS).write_text(record.model_copy(update=changes).model_dump_json(), "utf-8")


def text_of(folder):
    write_page(at(folder))
    page = (folder / PAGE).read_text("utf-8")
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def test_the_verdict_names_failures_and_forgets_stress_on_other_weights(folder):
    stress(folder)
    text = text_of(folder)
    assert "The detector caught 0 of" in text
    assert "Orthogonal at 8/255 fooled both the victim and the detector on 10 of 50 (20%)" in text
    assert "9 benign photos support a false-alarm rate of 10.00%" in text
    assert "Harmless changes raise false alarms" in text
    assert "The test is small" in text
    assert "ter2" not in text

    for change in ({"weights_digest": "other"}, {"threshold": 3}):
        stress(folder, **change)
        text = text_of(folder)
        assert "Orthogonal" not in text
        assert "No attacker who knows the detector was tried" in text
        assert "attrdet evaluate RUN --stress" in text


def test_curves_and_mistakes_rest_on_the_rows_that_were_measured(evaluated):
    findings = Findings(at(evaluated))
    assert {r["detector"] for r in findings.results} == {"default", "squeezing", "patchguard++"}
    for result in findings.results:
        scores = (rows["score"].to_pylist() for rows in findings.pairs(result))
        assert measure(*scores, result["threshold"]).items() <= result.items()
    missed, alarms = gallery.mistakes(findings)
    rows = pq.read_table(evaluated / "report/scores.parquet").to_pylist()
    ours = (r for r in rows if (r["detector"], r["attack"]) == ("default", missed[0].row.attack))
    assert missed[0].row.source == min(ours, key=lambda row: row["score"])["source"]
    assert not alarms


def test_the_comparison_keeps_certificates_apart_and_names_what_differs(evaluated):
    findings = Findings(at(evaluated))
    tables = comparison.paper_tables(findings)
    printed = [cell.published for cell in tables["accuracy"].rows["idg"]]
    assert printed == ["99.13", "97.98", "72.04"]
    detection = dict(
        zip(tables["detection"].attacks, tables["detection"].rows["patchguard++"], strict=True)
    )
    assert detection["lavan-3"].value
    assert not detection["pgd-linf"].applies
    assert not any(cell.published for cell in detection.values())
    assert tables["certified"].rows["patchguard++"][2].published == "31.10"
    named = {setting: values for setting, *values in differences(findings)}
    assert named["pgd-linf: steps"] == ["50", "5"]
    assert "pgd-linf: eps" not in named


def test_the_page_gives_the_settings_that_training_used(folder):
    detector = at(folder).detector("default")
    config = read_config(detector).model_copy(update={"training": Training(batch_size=77)})
    detector.write("config.json", config.model_dump_json().encode())
    assert '"batch_size": 77' in text_of(folder)


def test_without_a_default_the_validation_split_picks_the_detector(folder):
    run = at(folder)
    config, findings = read_config(run.detector("default")), Findings(run)
    findings.metrics["results"] = []
    for name, validation, scores in (("gbp", 0.9, ([1], [0])), ("idg", 0.8, ([0], [1]))):
        changed = config.model_copy(update={"validation_accuracy": validation})
        run.detector(name).write("config.json", changed.model_dump_json().encode())
        names = {"detector": name, "attribution": name, "attack": "pgd-linf"}
        findings.results.append(names | measure(*scores, 0.5))
    assert [result["detector"] for result in findings.leading] == ["gbp"]
    assert "Here it is ahead of GBP" in comparison.rankings(findings)[0]


def test_a_run_with_rivals_alone_gets_a_page_without_torch_or_ray(folder):
    shutil.rmtree(folder / "detectors")
    evaluate_in_process(at(folder), TINY, CPU)
    code = (
        "import sys; from attrdet.report.page import *; from attrdet.store.folder import Folder;"
        "write_page(Run(Folder.at(sys.argv[1]))); assert not {'torch', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, folder], cwd=ROOT, check=True)
    page = (folder / PAGE).read_text("utf-8")
    assert "no detector of its own" in page
    assert "No attacked test image was missed" not in page


def test_nearly_perfect_is_not_rounded_to_perfect():
    assert list(map(percent, (0, 0.0001, 0.9996, 1))) == ["0%", "0.01%", "99.96%", "100%"]


def test_in_a_browser(folder):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH.")
    from playwright.sync_api import sync_playwright

    stress(folder)
    write_page(at(folder))
    address, requests, errors = (folder / PAGE).as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror"):
            page.on(event, lambda error: errors.append(str(error)))
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        for section in ("verdict", "budget", "unseen", "alarms", "gallery", "mistakes"):
            assert HOSTILE in page.inner_text(f"#{section}")
        assert page.locator("script, [onerror]").count() == 0
        for section in ("roc", "budget", "training", "gallery", "mistakes"):
            assert page.locator(f"#{section} img").count()
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for width in (320, 768, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert not errors
