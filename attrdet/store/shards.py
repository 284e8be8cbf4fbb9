"""The Parquet shards: one row per photo and variant."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from attrdet.recipe import BENIGN, Split, slug

Row = dict[str, Any]

PICTURE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
ROWS_PER_GROUP = 64


def heatmap_column(attribution: str) -> str:
    return "heatmap_" + slug(attribution).replace("-", "_")


def schema(attributions: Sequence[str]) -> pa.Schema:
    """With the metadata that makes Hugging Face `datasets` show the pictures."""
    pictures = ["image", *map(heatmap_column, sorted(attributions))]
    features: Row = {name: {"_type": "Image"} for name in pictures}
    features["label"] = {"_type": "ClassLabel", "names": ["benign", "attacked"]}
    return pa.schema(
        [
            *((name, pa.string()) for name in ("source", "split", "attack")),
            *((name, pa.int64()) for name in ("label", "true_class", "predicted_class")),
            ("box", pa.list_(pa.int64())),
            *((name, PICTURE) for name in pictures),
        ],
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )


def encode(rows: list[Row], attributions: Sequence[str]) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    table = pa.Table.from_pylist(rows, schema(attributions))
    # The pictures are compressed already, and no two are alike.
    pq.write_table(table, sink, ROWS_PER_GROUP, compression="none", use_dictionary=False)
    return sink.getvalue()


def read_rows(
    file: pa.NativeFile, split: Split, attack: str | None, picture: str | None
) -> Iterator[Row]:
    """One split's rows, with the PNG of the `picture` column under "picture".

    With an `attack`: its rows and their benign twins, so the two labels are equally many.
    """
    parquet = pq.ParquetFile(file)
    rows = parquet.read(["source", "split", "attack", "label", "box"]).to_pylist()
    attacked = {row["source"] for row in rows if row["attack"] == attack}

    def wanted(row: Row) -> bool:
        paired = row["attack"] in (attack, BENIGN) and row["source"] in attacked
        return row["split"] == split and (attack is None or paired)

    if picture is None or not any(map(wanted, rows)):
        yield from filter(wanted, rows)
        return
    batches = parquet.iter_batches(ROWS_PER_GROUP, columns=[picture])
    for row, cell in zip(rows, (cell for batch in batches for cell in batch[0]), strict=True):
        if wanted(row):
            yield row | {"picture": cell["bytes"].as_py()}
