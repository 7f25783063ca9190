"""Writes the sample's questions in the layouts in which VQA data sets are published."""

import json
import shutil

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

ENGLISH_ONLY = ["data.languages=en", "data.zero_shot=[]"]


def take_rows(project):
    """Returns the sample's rows by split, each with its image's bytes in `image`, and empties the corpus's folder."""
    rows_by_split = {}
    for split in ("train", "test"):
        rows = project.rows(f"{split}.en.jsonl")
        for row in rows:
            row["image_id"] = row["image"]
            (path,) = (project.data / "images").glob(f"{row['image']}.*")
            row["image"] = {"bytes": path.read_bytes(), "path": "image.png"}
        rows_by_split[split] = rows

    shutil.rmtree(project.data)
    project.data.mkdir()
    return rows_by_split


def without(rows, *columns):
    return [{name: cell for name, cell in row.items() if name not in columns} for row in rows]


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=10)


def write_hub_layout(folder, rows_by_split, shards=2):
    """Writes Parquet shards as `push_to_hub` does."""
    for split, rows in rows_by_split.items():
        for index in range(shards):
            write_parquet(folder / f"data/{split}-{index:05d}-of-{shards:05d}.parquet", rows[index::shards])


def write_saved_layout(folder, rows_by_split):
    """Writes Arrow streams as `DatasetDict.save_to_disk` does."""
    (folder / "dataset_dict.json").write_text(json.dumps({"splits": list(rows_by_split)}))
    for split, rows in rows_by_split.items():
        name = "data-00000-of-00001.arrow"
        (folder / split).mkdir()
        (folder / split / "state.json").write_text(json.dumps({"_data_files": [{"filename": name}]}))
        (folder / split / "dataset_info.json").write_text("{}")
        table = pyarrow.Table.from_pylist(rows)
        with pyarrow.ipc.new_stream(str(folder / split / name), table.schema) as writer:
            writer.write_table(table)


def write_image_folders(folder, rows_by_split):
    """Writes the imagefolder layout. Each row has a file of its own, and every split uses the same names."""
    for split, rows in rows_by_split.items():
        (folder / split).mkdir()
        lines = []
        for index, row in enumerate(rows):
            (folder / split / f"{index}.png").write_bytes(row["image"]["bytes"])
            (cells,) = without([row], "image")
            lines.append(json.dumps(cells | {"file_name": f"{index}.png"}) + "\n")
        (folder / split / "metadata.jsonl").write_text("".join(lines))
