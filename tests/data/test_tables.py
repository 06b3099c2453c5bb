import csv
import gzip
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siglip_jax.data.sources import open_source
from siglip_jax.errors import UserError

PAIRS = [("a.png", ("a cat, asleep", "007")), ("sub/b.png", ("NaN",))]


def read(path, text, options=""):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return [(record.name, record.captions) for record in open_source(f"{path}{options}")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", 'image,caption\na.png,"a cat, asleep"\nsub/b.png,NaN\na.png,007\n'),
        ("t.CSV", "\ufeffImage ; CAPTION\r\na.png;a cat, asleep\r\n;\r\n\r\nsub\\b.png;NaN\r\n./a.png;007"),
        ("t.csv", 'My photos, 2026\n\ncaption,image,,\n"a cat, asleep",a.png,,\nNaN,sub/b.png\n007,a.png\n'),
        ("t.csv", "sep=;\nimage;caption\na.png;a cat, asleep\nsub/b.png;NaN\nimage;caption\na.png;007\n"),
        ("t.tsv", "image\tcaption\na.png\ta\xa0cat, asleep\nsub/b.png\tNaN\na.png\t007\n"),
        ("t.txt", "image\tcaption\r\na.png\ta cat, asleep\r\nsub/b.png\tNaN\r\na.png\t007\r\n".encode("utf-16")),
        ("t.csv.gz", gzip.compress(b"filepath\ttitle\ra.png\ta cat, asleep\rsub/b.png\tNaN\ra.png\t007", mtime=0)),
        ("t.token.txt", "a.png#0\ta cat, asleep\na.png#1\t007\nsub/b.png#0\tNaN\n"),
        ("t.json", json.dumps([{"image": name, "captions": captions} for name, captions in PAIRS])),
        ("t.json", "\n".join(json.dumps({"file_name": name, "text": captions}) for name, captions in PAIRS)),
        (
            "t.jsonl",
            '\ufeff{"Image": "a.png", "caption": ["a cat, asleep", "007"]}\n\n{"image": "sub/b.png", "caption": NaN}',
        ),
    ],
)
def test_tables_as_people_save_them_give_the_same_pairs(tmp_path, name, text):
    assert read(tmp_path / name, text) == PAIRS


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\xa0"), max_size=12),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(",;\t"),
)
def test_any_caption_survives_a_spreadsheet(tmp_path_factory, captions, separator):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("image", "caption"), *(("a.png", text) for text in captions)])
    assert open_source(path)[0].captions == tuple(text.strip() for text in captions)


def test_an_unquoted_tsv_keeps_its_quotes_and_its_rows(tmp_path):
    text = 'image\tcaption\na.png\t"Hello" she said\nb.png\t"never closed\nc.png\tlast\n'
    assert [captions for _, captions in read(tmp_path / "t.tsv", text)] == [
        ('"Hello" she said',),
        ('"never closed',),
        ("last",),
    ]


def test_a_later_quote_does_not_make_one_caption_of_a_tsvs_rows(tmp_path):
    text = 'image\tcaption\na.png\t"Sunset\nb.png\ta dog\nc.png\tmonitor, 27"\n'
    assert [captions for _, captions in read(tmp_path / "t.tsv", text)] == [('"Sunset',), ("a dog",), ('monitor, 27"',)]


def test_an_encoding_is_named_and_a_byte_order_mark_overrules_it(tmp_path):
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        content = "image,caption\na.png,café\n".encode(encoding)
        assert read(tmp_path / "t.csv", content, "#encoding=cp1252") == [("a.png", ("café",))]
    with pytest.raises(UserError, match="line 200002"):
        read(tmp_path / "t.csv", b"image,caption\n" + b"a.png,tea\n" * 200_000 + b"a.png,caf\xe9\n")
    with pytest.raises(UserError, match="no text encoding 'zlib'"):
        read(tmp_path / "t.csv", "", "#encoding=zlib")


def test_a_spreadsheet_is_read_from_the_sheet_that_names_images(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    book.active.append(["Notes"])
    for row in (["Autumn"], [], [None, "Image", "Caption"], [None, "a.png", "café"], [], [None, "b.png", 7]):
        book["Pairs"].append(row) if "Pairs" in book else book.create_sheet("Pairs").append(row)
    book.save(path)
    assert read(path, path.read_bytes()) == [("a.png", ("café",)), ("b.png", ("7",))]
    book.copy_worksheet(book["Pairs"])
    book.save(path)
    with pytest.raises(UserError, match=r"Pairs, Pairs Copy.*#sheet="):
        open_source(path)
    assert open_source(f"{path}#sheet=Pairs").size == 2


def test_other_columns_can_be_named(tmp_path):
    assert read(tmp_path / "t.csv", "File,Title\na.png,x\n", "#image=file,caption=title") == [("a.png", ("x",))]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "file;text\na.png;x\n", "no 'image' field. Found: file, text"),
        ("t.csv", "image,caption\na.png,a cat, asleep\n", "line 2: 3 values under 2 columns"),
        ("t.csv", 'image,caption\na.png,"open\nb.png,x\n', "line 2"),
        ("t.csv", "image,caption\n,x\n", "line 2: the image is not named"),
        ("t.csv", "image,caption,Caption\na.png,x,y\n", "2 fields called"),
        ("t.csv", "image,caption\nhttps://example.com/a.png,x\n", "is a URL"),
        ("t.csv", "image,caption\na.png,café\n".encode("cp1252"), "line 2: this is not UTF-8.*#encoding=cp1252"),
        ("t.csv", "image,caption\n", "no examples"),
        ("t.jsonl", '{"image": "a.png", "caption": "x"}\n{"image": \n', "line 2"),
        ("t.jsonl", '{"file": "a.png", "text": "x"}\n', "Found: file, text"),
        ("t.json", '{"images": [{"id": 1}], "annotations": []}', "not COCO"),
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.xlsx", "", "cannot be read as a spreadsheet"),
        ("t.csv.gz", gzip.compress(b"image,caption\na.png,x\n", mtime=0)[:-9], "not a whole gzip"),
        ("t.tar.gz", "x", "cannot read .tar.gz"),
        ("t.csv", 'image,caption\na.png,"Best day\nb.png,a dog\nc.png,a monitor 27"\n', "line 2: a quote opens"),
        ("t.csv", 'caption,image\n"Best day,a.png\na monitor 27",c.png\n', "line 2: a quote opens"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, text)


def test_coco_finds_its_images_beside_the_annotations(tmp_path):
    for folder in ("annotations", "val2017"):
        (tmp_path / folder).mkdir()
    (tmp_path / "val2017/a.png").write_bytes(b"pixels")
    document = {
        "images": [{"id": 5, "file_name": "a.png"}],
        "annotations": [{"image_id": 5, "caption": c} for c in "xy"],
    }
    (path := tmp_path / "annotations/captions_val2017.json").write_text(json.dumps(document))
    assert [(record.content(), record.captions) for record in open_source(path)] == [(b"pixels", ("x", "y"))]


def test_the_fingerprint_follows_the_contents_and_not_the_place(tmp_path):
    def fingerprint(folder, caption, picture=b"1"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.png").write_bytes(picture)
        (tmp_path / folder / "t.csv").write_text(f"image,caption\na.png,{caption}\n")
        return open_source(tmp_path / folder / "t.csv").fingerprint

    first = fingerprint("one", "cat")
    assert fingerprint("two", "cat") == first
    assert first not in (fingerprint("three", "cot"), fingerprint("four", "cat", b"2"))
