import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from siglip_jax.data.images import BrokenExample, decode
from siglip_jax.data.regions import as_boxes, read_regions
from siglip_jax.data.sources import open_source
from siglip_jax.data.sources.python_rows import PythonRows
from siglip_jax.data.spool import Spool
from tests import samples

BOXES = [{"phrase": "a ball", "box": [0.5, 0.25, 0.75, 1.0]}, {"phrase": "7", "box": [0.0, 0.0, 0.5, 0.5]}]
EXPECTED = [[("a ball", (0.5, 0.25, 0.75, 1)), ("7", (0, 0, 0.5, 0.5))], []]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "spooled", "tar", "rows"])
def test_every_format_gives_the_same_boxes(tmp_path, kind):
    samples.write_pictures(tmp_path, ["0.png", "1.png"])
    rows = [
        {"image": "0.png", "caption": ["x", "y"], "Boxes": BOXES},
        {"image": "1.png", "caption": ["z"], "Boxes": None},
    ]
    embedded = [row | {"image": samples.numbered_image(number)} for number, row in enumerate(rows)]
    path = tmp_path / f"data.{kind.replace('spooled', 'parquet')}"
    if kind == "jsonl":
        samples.write_jsonl(path, rows)
    elif kind == "csv":  # A row for each box.
        with path.open("w", newline="") as file:
            cells = [("0.png", "x", json.dumps(box)) for box in BOXES]
            csv.writer(file).writerows([("image", "caption", "boxes"), *cells, ("1.png", "z", "")])
    elif kind == "tar":
        members = ({f"{n}.png": samples.numbered_image(n), f"{n}.json": json.dumps(row)} for n, row in enumerate(rows))
        samples.write_tar(path, [member for sample in members for member in sample.items()])
    else:
        pq.write_table(pa.Table.from_pylist(embedded), path)
    source = PythonRows(embedded) if kind == "rows" else open_source(path)
    records = [Spool(source)[number] for number in range(2)] if kind == "spooled" else source
    assert [read_regions(record.boxes) for record in records] == EXPECTED


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([{"phrase": "a", "box": [10, 20, 110, 220]}], "fractions"),
        ([{"phrase": "a", "box": [0.5, 0.5, 0.2, 0.2]}], "left, top, right, bottom"),
        ([[0, 0, 1, 1]], "phrase"),
        ([{"phrase": "a", "box": [0, 0, 1]}], "phrase"),
        ("[{", "JSON"),
    ],
)
def test_a_bad_box_is_refused_with_the_cause(value, cause):
    with pytest.raises(BrokenExample, match=cause):
        read_regions(as_boxes(value))


@pytest.mark.slow
def test_a_scenes_boxes_hold_its_emoji():
    for record, _ in zip(open_source("tfds:twemoji_scenes:test"), range(20), strict=False):
        drawn, regions = (np.asarray(decode(record.content())) < 255).any(axis=2), read_regions(record.boxes)
        assert record.captions == (" and ".join(region.phrase for region in regions),)
        for left, top, right, bottom in (np.rint(72 * np.array(region.box)).astype(int) for region in regions):
            assert drawn[top:bottom, left:right].any()
            drawn[top:bottom, left:right] = False
        assert not drawn.any()
