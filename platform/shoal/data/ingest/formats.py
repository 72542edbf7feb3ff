"""Tells a data file's format from its name, or from its first bytes."""

import json
import posixpath
import re

from shoal.errors import JobError
from shoal.storage.paths import AnyPath
from shoal.storage.text_io import COMPRESSED, Head

_KINDS = {
    "json": ".jsonl .ndjson .json .jsonlines",
    "parquet": ".parquet .pq",
    "arrow": ".arrow .arrows .feather .ipc",
    "csv": ".csv .tsv",
    "npy": ".npy",
    "bin": ".bin .ds",
}
_UNPACK = "unpack it, and name the files in it"
_EXPORT = "write its records as JSON Lines or Parquet"
_SAVE_IDS = "load it, and save its token ids with np.save"
_EXTRACT = "extract its text into a .txt file"
MEDIA = "an image, audio or video"
# Formats that Shoal does not read: their suffixes, a pattern for their first bytes, and a remedy.
_FOREIGN = {
    "TFRecord": (".tfrecord .tfrecords .tfrec", None, _EXPORT),
    "ArrayRecord": (".array_record .arrayrecord", None, _EXPORT),
    "a MosaicML Streaming (MDS) shard": (".mds", None, _EXPORT),
    "a tar archive or WebDataset shard": (".tar .tgz", rb".{257}ustar(\0|  \0)", _UNPACK),
    "a zip archive": (".zip", rb"PK\x03\x04", _UNPACK),
    "a 7z or RAR archive": (".7z .rar", rb"7z\xbc\xaf|Rar!\x1a", _UNPACK),
    "LZ4, Brotli or Snappy": (".lz4 .br .snappy", rb"\x04\x22\x4d\x18", "decompress it"),
    "a spreadsheet": (".xlsx .xls .xlsm .ods", None, "save it as CSV"),
    "a word processor's document": (".docx .doc .odt .epub", None, _EXTRACT),
    "a PDF": (".pdf", rb"%PDF-\d", _EXTRACT),
    "a pickle or PyTorch file": (".pkl .pickle .pt .pth", rb"\x80[\x02-\x05]", _SAVE_IDS),
    "a NumPy archive": (".npz", None, "unzip it, and name the .npy file of token ids in it"),
    "HDF5": (".h5 .hdf5", rb"\x89HDF", _SAVE_IDS),
    "safetensors": (".safetensors", None, _SAVE_IDS),
    "a database": (".sqlite .sqlite3 .db .duckdb .mdb", rb"SQLite format 3\0", _EXPORT),
    "Avro, ORC or Lance": (".avro .orc .lance", rb"Obj\x01", _EXPORT),
    "a web archive (WARC or WET)": ("", rb"WARC/1\.\d\r?\n", _EXPORT),
    "a NumPy array": ("", rb"\x93NUMPY", "end its name with .npy"),
    "Megatron's index": (".idx", rb"MMIDIDX\0", "name the .bin file that belongs to it"),
    MEDIA: (
        ".png .jpg .jpeg .gif .webp .bmp .ico .tif .tiff .wav .mp3 .flac .ogg .mp4",
        rb"\x89PNG|\xff\xd8\xff",
        "Shoal trains on text, so leave it out",
    ),
}
_KIND_BY_SUFFIX = {suffix: kind for kind, all_ in _KINDS.items() for suffix in all_.split()}
_FOREIGN_BY_SUFFIX = {suffix: name for name, row in _FOREIGN.items() for suffix in row[0].split()}
_SHARD = re.compile(r"(\.[a-z_]+)-\d+(-of-\d+)?$")  # x.tfrecord-00000-of-01024
_CORPUS_SUFFIX = re.compile(r"(\.(txt|text|raw|tokens|train|valid|test|\d+))?")
_POINTER = re.compile(r"version https://git-lfs|/annex/objects/")
_WEB_PAGE = re.compile(r"<!doctype html|<html|(<\?xml[^>]*>\s*)?<Error>", re.IGNORECASE)


def split_name(file: AnyPath) -> tuple[str, str, bool]:
    """Returns the stem, the format's suffix and whether it is compressed, all by the name."""
    name = file.name.lower()
    if is_compressed := name.endswith(COMPRESSED):
        name = name.rpartition(".")[0]
    stem, suffix = posixpath.splitext(name)
    if shard := _SHARD.match(suffix):
        return stem + suffix[shard.end(1) :], shard[1], is_compressed
    return stem, suffix, is_compressed


def foreign_format(file: AnyPath) -> str | None:
    """Returns what the file's name says it is, if that is a format that Shoal does not read."""
    return _FOREIGN_BY_SUFFIX.get(split_name(file)[1])


def is_corpus_name(file: AnyPath) -> bool:
    """Returns whether a text file is named as corpora are, unlike source code or Markdown."""
    return bool(_CORPUS_SUFFIX.fullmatch(split_name(file)[1]))


def kind_of(file: AnyPath) -> str:
    """Returns the format that the name implies: text, json, parquet, arrow, csv, npy or bin."""
    _, suffix, is_compressed = split_name(file)
    if suffix in _FOREIGN_BY_SUFFIX:
        raise _unread(file, _FOREIGN_BY_SUFFIX[suffix])
    kind = _KIND_BY_SUFFIX.get(suffix, "text")
    if is_compressed and kind in ("npy", "bin"):
        raise JobError(f"{file}: token files are read by range, so unpack or convert it")
    return kind


def kind_by_content(file: AnyPath, head: Head) -> str:
    """Returns the format of a file of text or records, whatever its name promises."""
    named = kind_of(file)
    if binary := _binary_kind(file, head.content):
        if head.is_compressed:
            raise JobError(f"{file}: it is {binary.title()} in a compressed file; decompress it")
        return binary
    if not (text := head.text.lstrip("\ufeff \t\r\n")):
        return named
    if _POINTER.match(text):
        raise JobError(
            f"{file}: it is a Git LFS or git-annex pointer, not the data; fetch the data with "
            "`git lfs pull`, `git annex get` or `hf download`"
        )
    if _WEB_PAGE.match(text) and (named != "text" or split_name(file)[1] == ".txt"):
        raise JobError(
            f"{file}: it is a web page, as a failed download leaves; download it again, or end "
            "its name with .html to train on the page"
        )
    if "\0" in text.partition("\n")[0] and named not in ("parquet", "arrow"):
        raise not_text(file)
    if _holds_json(text, is_data=named != "text" or is_corpus_name(file)):
        return "json"
    if named == "json" and not re.search(r'\A\[|^\s*\{\s*("|\}|\Z)', text, re.MULTILINE):
        raise JobError(
            f'{file}, line 1: not JSON; write one object on each line, as in {{"text": "..."}}, '
            "or end its name with .txt or .csv if it is that"
        )
    return named


def not_text(file: AnyPath) -> JobError:
    return JobError(
        f"{file}: holds NUL bytes, so is not text; if it is UTF-16, save it as UTF-8, and if it "
        f"holds token ids, end its name with .bin. Otherwise {_EXPORT}"
    )


def _binary_kind(file: AnyPath, content: bytes) -> str | None:
    if content.startswith(b"PAR1\x15"):
        return "parquet"
    if content.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    for name, (_, magic, _) in _FOREIGN.items():
        if magic and re.match(magic, content, re.DOTALL):
            raise _unread(file, name)
    return None


def _holds_json(text: str, is_data: bool) -> bool:
    """A source tree has JSON under many names, so there only JSON Lines counts as records."""
    if not re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        return False
    first, _, rest = text.partition("\n")
    if text.startswith("[") or not rest.strip():
        return is_data
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return False
    return rest.lstrip().startswith("{")


def _unread(file: AnyPath, name: str) -> JobError:
    return JobError(f"{file}: it is {name}, which Shoal does not read; {_FOREIGN[name][2]}")
