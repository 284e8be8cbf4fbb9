import shutil

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from attrdet.attributions import heatmaps
from attrdet.errors import AttrdetError, InputError
from attrdet.stages.selection import subject_share
from attrdet.stages.status import require_photos, status_of
from attrdet.store.images import decode_png
from tests.helpers import generate_here, quick_recipe, rows_of, write_photos

RECIPE = quick_recipe(attributions=["ig", "gbp", "idg"], precision="fp32")


def picture(row, column="image"):
    return torch.tensor(decode_png(row[column]["bytes"]))


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    generate_here(photos, out, RECIPE, limit=12)
    return out


def test_rows_hold_what_an_attacker_could_send(run, tiny):
    rows = rows_of(run)
    benign = {row["source"]: row for row in rows if row["attack"] == "none"}
    assert len(benign) == sum(row["label"] == 0 for row in rows) == 12
    assert {row["attack"] for row in rows} == {"none", "pgd-linf", "lavan-3"}
    for row in rows:
        twin, image = benign[row["source"]], picture(row)[None]
        predicted = tiny.predict(image)
        assert row["split"] == twin["split"]
        assert row["predicted_class"] == predicted
        assert (row["predicted_class"] != twin["predicted_class"]) == row["label"]
        if row["attack"] == "pgd-linf":
            assert (image.int() - picture(twin)).abs().max() <= 8
        maps = heatmaps(tiny, ["gbp", "ig"], RECIPE.attribution_settings, image, predicted)
        for name, expected in maps.items():
            assert (picture(row, f"heatmap_{name}").float() - expected).abs().mean() < 0.5


def test_hugging_face_datasets_shows_the_images(run, tmp_path):
    files = f"{run}/data/**/*.parquet"
    dataset = datasets.Dataset.from_parquet(files, cache_dir=str(tmp_path))
    assert len(dataset) == len(rows_of(run))
    assert dataset.features["label"].names == ["benign", "attacked"]
    for column in ("image", "heatmap_ig", "heatmap_gbp", "heatmap_idg"):
        assert isinstance(dataset[0][column], Image.Image)
        assert dataset[0][column].size == (32, 32)


def test_a_rerun_redoes_only_what_is_missing_or_damaged(photos, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "receipts/shard-00000.json").unlink()
    (copy / "data/shard-00002.parquet").write_bytes(b"PAR1")
    assert generate_here(photos, copy, RECIPE, limit=12).pending == [0, 2]
    assert rows_of(copy) == rows_of(run)
    assert generate_here(photos, copy, RECIPE, limit=14).pending == [3]


def test_other_settings_never_mix(photos, run):
    before = rows_of(run)
    with pytest.raises(InputError, match=r"other settings \(seed\)"):
        generate_here(photos, run, RECIPE.changed({"seed": 1}), limit=12)
    assert rows_of(run) == before


def test_a_foreign_folder_is_left_alone(photos, tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match="another --out"):
        generate_here(photos, tmp_path, RECIPE)


def test_an_incomplete_run_is_refused(photos, tmp_path):
    run = generate_here(photos, tmp_path, quick_recipe(), limit=5).run
    (tmp_path / "receipts/shard-00001.json").unlink()
    assert not status_of(run)["complete"]
    with pytest.raises(AttrdetError, match="1 of this run's 2"):
        run.complete_receipts()


def test_drops_are_counted_by_reason(tiny, tmp_path):
    photos = write_photos(tmp_path / "photos", 3)
    Image.open(photos / "000.png").convert("L").save(photos / "grey.png")
    Image.open(photos / "000.png").save(photos / "copy.bmp")
    (photos / "broken.jpg").write_bytes(b"not a photo")
    generate_here(photos, tmp_path / "all", quick_recipe())
    benign = {row["source"]: row for row in rows_of(tmp_path / "all") if not row["label"]}
    assert len(benign) == 5
    assert benign["copy.bmp"]["split"] == benign["000.png"]["split"]

    labels = {source: row["predicted_class"] for source, row in benign.items()} | {"broken.jpg": 0}
    labels["001.png"] = (labels["001.png"] + 1) % 10
    (tmp_path / "l.csv").write_text(
        "file,label\n" + "".join(f"{k},{v}\n" for k, v in labels.items())
    )
    recipe = quick_recipe(selection={"rgb_only": True, "correct_only": True})
    status = status_of(
        generate_here(photos, tmp_path / "some", recipe, labels=f"{tmp_path}/l.csv").run
    )
    assert status["dropped"] == {"unreadable": 1, "not RGB": 1, "misclassified": 1}
    assert list(status["unreadable"]) == ["broken.jpg"]
    assert status["kept"] == 3


def test_a_run_that_kept_nothing_says_why_and_can_start_afresh(photos, tmp_path):
    work = generate_here(photos, tmp_path, quick_recipe(selection={"max_subject": 0.001}), limit=4)
    with pytest.raises(InputError, match="--max-subject 1"):
        require_photos(status_of(work.run))
    assert status_of(generate_here(photos, tmp_path, quick_recipe(), limit=4).run)["kept"] == 4


def test_the_subject_is_the_box_around_the_dark_pixels():
    pixels = np.full((3, 100, 100), 230, np.uint8)
    pixels[:, 10:20, 10:20] = pixels[:, 50:60, 40:50] = 20
    assert subject_share(pixels) == pytest.approx(0.5 * 0.4, abs=0.02)


def test_a_limit_does_not_change_the_classes_of_folders(tmp_path):
    for index, name in enumerate("abcdefghij"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (32, 32), (index, 0, 0)).save(tmp_path / "photos" / name / "1.png")
    generate_here(tmp_path / "photos", tmp_path / "run", quick_recipe(), limit=3)
    found = {row["source"][0]: row["true_class"] for row in rows_of(tmp_path / "run")}
    assert len(found) == 3
    assert all("abcdefghij"[true_class] == name for name, true_class in found.items())
