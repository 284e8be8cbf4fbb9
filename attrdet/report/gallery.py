"""The page's pictures, from as few shards and row groups as will do."""

import io
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from attrdet.recipe import BENIGN
from attrdet.report.findings import Findings
from attrdet.store.run import Run
from attrdet.store.shards import Row, heatmap_column

SIDE, QUALITY = 224, 70
PHOTOS, PICTURES = 3, 36  # The gallery's limits.
SHARDS = 3  # The most that the gallery opens.
MISTAKES = 6  # Of each kind.


@dataclass(frozen=True)
class Shown:
    """One row of a shard, with its pictures as WebP."""

    source: str
    attack: str
    true_class: str
    predicted_class: str
    pictures: list[bytes]


@dataclass(frozen=True)
class Mistake:
    row: Shown
    detector: str
    score: float
    threshold: float


def gallery(findings: Findings) -> list[list[Shown]]:
    """Test photos, each benign and under a pixel and a patch attack. Scores play no part."""
    run = findings.run
    columns = ["image", *map(heatmap_column, run.manifest.recipe.attributions)]
    settings = run.manifest.data_settings["attacks"]
    patches = [name for name in findings.attacks if "area" in settings[name]]
    patches.sort(key=lambda name: -max(settings[name]["area"]))
    pixels = [name for name in findings.attacks if name not in patches]
    attacks = [*pixels[:1], *patches[:1]]
    count = min(PHOTOS, max(1, PICTURES // (len(columns) * (1 + len(attacks)))))

    def promise(shard: int) -> list[int]:
        return sorted(findings.receipts[shard].fooled["test"][name] for name in attacks)

    photos: list[tuple[int, str, list[str]]] = []
    shards = sorted(findings.receipts, key=promise, reverse=True)[:SHARDS]
    for shard in (shard for shard in shards if any(promise(shard))):
        with run.open_shard(shard) as file:
            rows = pq.ParquetFile(file).read(["source", "split", "attack"]).to_pylist()
        have = {(row["source"], row["attack"]) for row in rows if row["split"] == "test"}
        for source in sorted({source for source, _ in have}):
            if fooled := [attack for attack in attacks if (source, attack) in have]:
                photos.append((shard, source, [BENIGN, *fooled]))
    photos.sort(key=lambda photo: -len(photo[2]))
    return [list(_read(run, *photo, columns)) for photo in photos[:count]]


def mistakes(findings: Findings) -> tuple[list[Mistake], list[Mistake]]:
    """The missed attacks, and the false alarms, that lie farthest from the threshold."""
    run = findings.run

    def worst(detector: str, attack: str) -> list[Row]:
        wrong = pc.field("score") > findings.detectors[detector].threshold
        rows = findings.scores(detector, attack).filter(wrong if attack == BENIGN else ~wrong)
        order = "descending" if attack == BENIGN else "ascending"
        return rows.sort_by([("score", order)])[:MISTAKES].to_pylist()

    def in_turn(groups: Iterator[list[Row]]) -> list[Row]:
        return [row for rank in zip_longest(*groups) for row in rank if row][:MISTAKES]

    missed = in_turn(worst(r["detector"], r["attack"]) for r in findings.leading)
    names = dict.fromkeys(result["detector"] for result in findings.leading)
    alarms = in_turn(worst(name, BENIGN) for name in names)
    plan = run.read_plan()

    def mistake(row: Row) -> Mistake:
        shard = plan["shard"][pc.index(plan["source"], row["source"]).as_py()].as_py()
        (shown,) = _read(run, shard, row["source"], [row["attack"]], ["image"])
        threshold = findings.detectors[row["detector"]].threshold
        return Mistake(shown, row["detector"], row["score"], threshold)

    return list(map(mistake, missed)), list(map(mistake, alarms))


def _read(
    run: Run, shard: int, source: str, attacks: Collection[str], columns: Sequence[str]
) -> Iterator[Shown]:
    rows: dict[str, Row] = {}
    with run.open_shard(shard) as file:
        parquet = pq.ParquetFile(file)
        for group in range(parquet.num_row_groups):
            if source in parquet.read_row_group(group, ["source"])["source"].to_pylist():
                names = ["source", "attack", "true_class", "predicted_class", *columns]
                table = parquet.read_row_group(group, names).filter(pc.field("source") == source)
                rows |= {row["attack"]: row for row in table.to_pylist()}
    labels = {index: label for label, index in run.manifest.classes.items() if not label.isdigit()}
    for attack in attacks:
        row = rows[attack]
        true, predicted = (
            labels.get(row[name], f"class {row[name]}")
            for name in ("true_class", "predicted_class")
        )
        yield Shown(source, attack, true, predicted, [_webp(row[c]["bytes"]) for c in columns])


def _webp(png: bytes) -> bytes:
    picture, file = Image.open(io.BytesIO(png), formats=["PNG"]), io.BytesIO()
    picture.thumbnail((SIDE, SIDE))
    picture.save(file, "WEBP", quality=QUALITY)
    return file.getvalue()
