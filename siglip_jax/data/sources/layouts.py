"""Recognises what a folder or a glob holds, from the files that mark each layout."""

import collections
import posixpath
import re
from collections.abc import Callable

from etils import epath

from siglip_jax import text
from siglip_jax.data import images
from siglip_jax.data.location import Location
from siglip_jax.data.records import Source, names_images
from siglip_jax.data.sources import folder, json_tables, parquet, splits, text_tables, webdataset
from siglip_jax.data.sources.conversations import ConversationSource
from siglip_jax.data.sources.listing import Listing
from siglip_jax.data.sources.table import Table, TableSource
from siglip_jax.errors import UserError
from siglip_jax.files import File, stem, suffix

TABLE_READERS: dict[str, Callable[[Location, str], Table]] = {
    **dict.fromkeys(("csv", "tsv", "txt", "token"), text_tables.read_csv),
    **dict.fromkeys(("xlsx", "xlsm", "xls", "ods"), text_tables.read_spreadsheet),
    **dict.fromkeys(("jsonl", "ndjson"), json_tables.read_jsonl),
    "json": json_tables.read_json,
    "parquet": parquet.read_paths,
}
# Tables whose names say that they describe the pictures beside them.
_MARKED_TABLES = {
    "a Hugging Face imagefolder": re.compile(r"metadata\.(csv|jsonl|parquet)"),
    "COCO's captions": re.compile(r"captions_\w+\.json"),
    "Karpathy's captions": re.compile(r"dataset_(coco|flickr\w+)\.json"),
    "Flickr's caption file": re.compile(r"[^.]+\.token(\.txt)?"),
}
_HUB_SHARD = re.compile(r".*-\d{5}-of-\d{5}[^/]*")
_LAYOUT_FILES = re.compile(
    r".*(_stats\.json|/(nshards|classnames|dataset_type|zeroshot_classification_templates)\.txt)"
)
_NAMES = {"tar": "tar files", "images": "images", "parquet": "Parquet data", "tfrecord": "TFRecord files"}
_MAX_TRIED_TABLES = 64


def file_type(path: str) -> str:
    """A compressed table has the type of what it holds."""
    inner = suffix(stem(path)) if suffix(path) in text.COMPRESSIONS else None
    return suffix(path) if inner is None else inner if inner in TABLE_READERS else f"{inner}.{suffix(path)}".lstrip(".")


class Layout:
    """The files of a listing, by the part that they play."""

    def __init__(self, location: Location, listing: Listing, index_folder: epath.Path) -> None:
        self._location, self._listing, self._index_folder = location, listing, index_folder
        self._by_type = by_type = collections.defaultdict[str, list[File]](list)
        for file in listing.files:
            by_type["images" if suffix(file.path) in images.SUFFIXES else file_type(file.path)].append(file)
        self._paths = {file.path for file in listing.files}
        self._tfrecords = by_type["tfrecord"] + by_type["tfrecords"]
        # img2dataset describes each shard, be it a file or a folder, in a Parquet file of the same name.
        shards = {stem(file.path) for file in by_type["tar"] + self._tfrecords}
        self._shard_folders = {
            name
            for name in {posixpath.dirname(file.path) for file in by_type["images"]}
            if posixpath.basename(name).isdecimal() and {f"{name}.parquet", f"{name}_stats.json"} & self._paths
        }
        self._side_files = {f"{name}.parquet" for name in shards | self._shard_folders}
        owners = {name for file in by_type["images"] for name in (file.path, stem(file.path))}
        self._sidecars = [file for file in by_type["txt"] + by_type["json"] if stem(file.path) in owners]
        self._side_files |= {file.path for file in self._sidecars}
        self._side_files |= set(filter(_LAYOUT_FILES.fullmatch, self._paths - self._side_files))
        # The files that are read, or belong to another split.
        self._explained: set[str] = set()

    def open(self) -> Source:
        source = self._open()
        source.passed_over.update(self._listing.passed_over)
        for path in self._paths - self._explained - self._side_files:
            source.passed_over[f".{kind} files" if (kind := file_type(path)) else "files with no suffix"] += 1
        return source

    def _open(self) -> Source:
        parquets = self._parquets()
        readings = {
            "tar": self._by_type["tar"],
            "tfrecord": self._tfrecords,
            "parquet": parquets["data"],
            "images": self._by_type["images"],
        }
        readings = {name: found for name, found in readings.items() if found}
        wanted = self._location.options.get("format")
        if not readings and not wanted and parquets["ours"] and not self._tables(parquets["table"]):
            # Our own embeddings and captions are data only where there is nothing else.
            if parquet.holds_captioned_paths(parquets["ours"][0].path):
                return self._open_tables(parquets["ours"])
            return self._open_shards("parquet", parquets["ours"])
        if wanted == "parquet":
            readings = {"parquet": parquets["data"] or parquets["ours"]}
        elif wanted:
            readings = {name: found for name, found in readings.items() if name == wanted}
        if wanted not in (None, "table") and not any(readings.values()):
            raise UserError(f"{self._location.where} holds no {_NAMES[str(wanted)]}.")
        if not readings:
            return self._open_tables(self._tables(parquets["table"]) or self._unreadable(parquets["other"]))
        marked = [name for name, found in readings.items() if name != "images" and self._is_marked(found)]
        if len(readings) > 1 and len(marked) != 1:
            first, second = list(readings)[:2]
            raise UserError(
                f"{self._location.where} holds both {_NAMES[first]} and {_NAMES[second]}, such as "
                f"{' and '.join(posixpath.basename(readings[name][0].path) for name in (first, second))}. "
                f"Choose by ending DATA with #format={first} or #format={second}."
            )
        name = next(iter(marked or readings))
        if name == "images":
            return self._open_pictures([] if wanted else self._tables(parquets["table"]))
        return self._open_shards(name, readings[name])

    def _is_marked(self, shards: list[File]) -> bool:
        """As the work of Hugging Face, img2dataset or CLIP_benchmark, beside which a picture is an illustration."""
        path = shards[0].path
        marks = {f"{stem(path)}_stats.json", f"{posixpath.dirname(path)}/nshards.txt"}
        return bool(_HUB_SHARD.fullmatch(path) or marks & self._paths)

    def _parquets(self) -> dict[str, list[File]]:
        """By `parquet.kind_of`. Files whose names differ only in their numbers are taken to be of one kind."""
        found = [file for file in self._by_type["parquet"] if file.path not in self._side_files]
        by_kind = collections.defaultdict[str, list[File]](list)
        for own in _grouped(found, lambda file: re.sub(r"\d+", "0", file.path)):
            by_kind[parquet.kind_of(self._location, own[0].path)] += own
        if not self._by_type["images"] and by_kind["data"]:
            # Beside other shards, a damaged one must stop the run. Embeddings are alike whoever wrote them.
            by_kind["data"] += by_kind["damaged"] + by_kind["ours"] * parquet.holds_embeddings(by_kind["data"][0].path)
        by_kind["other"] += by_kind["damaged"]
        return collections.defaultdict(list, {kind: sorted(found) for kind, found in by_kind.items()})

    def _tables(self, parquets: list[File]) -> list[File]:
        """The files that list pictures."""
        others = [file for kind in TABLE_READERS if kind != "parquet" for file in self._by_type[kind]]
        if len(self._paths) == 1:
            return others + parquets
        others = [file for file in others if file.path not in self._side_files]
        others.sort(key=lambda file: (not _marking(file), file.path.count("/")))
        tried = max(_MAX_TRIED_TABLES, sum(1 for file in others if _marking(file)))
        found = [file for file in others[:tried] if self._lists_pictures(file.path)]
        if not self._by_type["images"]:
            # A table with a faulty header among others of its type is an error, and not a stray file.
            types = {file_type(file.path) for file in found} - {"txt", "json"}
            found = list({*found, *(file for file in others if file_type(file.path) in types), *others[tried:]})
        return sorted(found + parquets)

    def _lists_pictures(self, path: str) -> bool:
        try:
            if TABLE_READERS[file_type(path)] is text_tables.read_spreadsheet:
                return bool(text_tables.read_spreadsheet(self._location, path))
            start = text.head(path, self._location.encoding)
        except UserError:
            return False
        if file_type(path) == "json" and re.search(r'"(images|annotations)"\s*:\s*\[', start):
            return not posixpath.basename(path).startswith(("instances_", "person_keypoints_", "image_info_"))
        is_json = "json" in file_type(path)
        if is_json and re.search(r'"conversations"\s*:\s*\[', start):
            return True
        cells = re.findall(r'"([^"]*)"\s*:', start) if is_json else re.split(r'[,\t;|"\r\n]', start[:8192])
        return bool(text_tables.TOKEN_LINE.match(start)) or any(names_images(self._location, cell) for cell in cells)

    def _unreadable(self, parquets: list[File]) -> list[File]:
        """With no data in sight: a table whose reader can say what is wrong with it, or else the error."""
        where = self._location.where
        for found in (parquets, *(self._by_type[kind] for kind in ("csv", "tsv", "jsonl", "xlsx"))):
            if found:
                return found
        if not self._paths:
            raise UserError(f"There is no data at {where}.")
        if all(path.endswith("_stats.json") for path in self._paths):
            raise UserError(f"{where} holds img2dataset's statistics but no pictures. Was its output_format dummy?")
        types = sorted({f".{file_type(path)}" for path in self._paths})
        raise UserError(
            f"{where}: cannot read {', '.join(types[:12])} files as data. DATA is images, uncompressed .tar shards, "
            ".parquet, .tfrecord, a .csv, .tsv, .xlsx, .jsonl or .json table, or a TFDS folder."
        )

    def _choose_split(self, found: list[File]) -> tuple[list[File], Callable[[Source], Source]]:
        """The split's files, and a function that tells their source so."""
        chosen, split = splits.choose_files(self._location, found)
        self._explained |= {file.path for file in found}

        def told(source: Source) -> Source:
            source.split = source.split or split
            source.passed_over["files outside that split"] += len(found) - len(chosen)
            return source

        return chosen, told

    def _open_shards(self, kind: str, found: list[File]) -> Source:
        shards, told = self._choose_split(found)
        arguments = self._location, shards, self._index_folder
        source: Source
        if kind == "tar":
            benchmark_type = _clip_benchmark_type(shards)
            source = webdataset.TarSource(*arguments, has_caption_lines=benchmark_type == "retrieval")
            source.layout = f"CLIP_benchmark's {benchmark_type} shards" if benchmark_type else source.layout
        elif kind == "tfrecord":
            from siglip_jax.data.sources import tfrecords  # Slow to import.

            source = tfrecords.TfRecordSource(*arguments)
        else:
            source = parquet.ParquetSource(*arguments)
        if f"{stem(shards[0].path)}_stats.json" in self._paths:
            source.layout = f"img2dataset's {source.layout}"
        return told(source)

    def _open_tables(self, found: list[File]) -> Source:
        marked = _grouped(list(filter(_marking, found)), _marking)
        tables, told = self._choose_split(marked[0] if marked else found)
        # One table saved in two formats would give each pair twice.
        copies = max(
            _grouped(tables, lambda file: file.path.rpartition(f".{file_type(file.path)}")[0] or file.path), key=len
        )
        if len(rivals := [own[0] for own in marked] if len(marked) > 1 else copies) > 1:
            raise UserError(
                f"{self._location.where} has both {rivals[0].path} and {rivals[1].path}. Name one of them as DATA."
            )
        is_imagefolder = _marking(tables[0]) == "a Hugging Face imagefolder"
        read = [TABLE_READERS[file_type(file.path)](self._location, file.path) for file in tables]
        source: TableSource
        if any(table.holds_conversations for table in read):
            source = ConversationSource(self._location, read)
        else:
            source = TableSource(self._location, read, has_split_folders=is_imagefolder)
        source.layout = str(_marking(tables[0])) if is_imagefolder else source.layout
        if len(self._paths) > 1 and not is_imagefolder:
            source.layout += f" ({posixpath.basename(tables[0].path)}{', and more' * (len(tables) > 1)})"
        if source.size and self._by_type["images"]:
            pictures = {file.path for file in self._by_type["images"]}
            source.passed_over["pictures that are not listed"] += len(pictures - set(source.paths()))
            self._explained |= pictures
        return told(source)

    def _open_pictures(self, tables: list[File]) -> Source:
        pictures = self._by_type["images"]
        if any(map(_marking, tables)) or splits.are_splits([posixpath.basename(stem(file.path)) for file in tables]):
            return self._open_tables(tables)
        chosen, told = self._choose_split(pictures)
        source = folder.FolderSource(self._location, chosen + self._sidecars, has_classes=not self._shard_folders)
        source.layout = "img2dataset's files" if self._shard_folders else source.layout
        source.tables = [file.path for file in tables]
        if tables and (source.has_captions or source.has_labels):
            raise UserError(
                f"{self._location.where} can be read as {source.layout}, or by the table {tables[0].path}. "
                "Choose by ending DATA with #format=images, or name the table as DATA."
            )
        if len(tables) == 1:
            # A table that lists just these pictures says all that the folder does, and more.
            try:
                listed = self._open_tables(tables)
            except UserError:
                return told(source)
            if listed.has_conversations or (listed.size == source.size and set(listed.paths()) >= set(source.paths())):
                return listed
            self._explained.discard(tables[0].path)
        return told(source)


def _grouped(found: list[File], key: Callable[[File], object]) -> list[list[File]]:
    groups = collections.defaultdict(list)
    for file in found:
        groups[key(file)].append(file)
    return list(groups.values())


def _marking(file: File) -> str | None:
    name = posixpath.basename(file.path)
    return next((layout for layout, pattern in _MARKED_TABLES.items() if pattern.fullmatch(name.lower())), None)


def _clip_benchmark_type(shards: list[File]) -> str | None:
    """Its shards lie in a split's folder, with `nshards.txt`. Above them, `dataset_type.txt` marks retrieval."""
    here = posixpath.dirname(shards[0].path)
    places = f"{here}/dataset_type.txt", f"{posixpath.dirname(here)}/dataset_type.txt"
    if marker := next((path for path in places if epath.Path(path).exists()), None):
        return text.read_text(marker).strip().lower()
    return "classification" if epath.Path(here, "nshards.txt").exists() else None
