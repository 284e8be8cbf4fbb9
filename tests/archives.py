"""Photos packed as ImageNet, WebDataset and Hugging Face pack them."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq


def write_tar(path, files):
    with tarfile.open(path, "w") as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_parquet(path, images, labels=None, names=None, group=None):
    cells = [{"bytes": data, "path": f"{row}.png"} for row, data in enumerate(images)]
    table = pa.table({"image": cells} | ({"label": labels} if labels else {}))
    if names:
        features = {"label": {"_type": "ClassLabel", "names": names}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = table.replace_schema_metadata(metadata)
    pq.write_table(table, path, group, use_dictionary=False, write_batch_size=16)
    return path
