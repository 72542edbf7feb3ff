"""Tells a folder's data from the files that come with it: cards, metadata, scripts and markers."""

import posixpath
import re
from collections import defaultdict

from shoal.data.ingest.formats import MEDIA, foreign_format, is_corpus_name, kind_of, split_name
from shoal.errors import MissingInput
from shoal.storage.paths import AnyPath
from shoal.storage.text_io import read_json

Listing = dict[str, AnyPath]  # by the path below the folder that the job names
_NEVER_DATA = re.compile(
    r"""(^|/)(
        (_temporary|_delta_log|_spark_metadata|__pycache__|__macosx)/.*
        | _[^./]* | thumbs\.db | desktop\.ini | ~\$[^/]*
        | (dataset_infos?|dataset_dict|state|features|index|meta|metadata|manifest|stats)\.json
        | (config|generation_config|package|package-lock|tsconfig|croissant)\.json
        | (tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json
        | meta\.pkl | tokenizer\.model | spiece\.model | cache-[^/]*\.arrow
        | (md5|sha\d*|check)sums?(\.[^/]*)?
        | [^/]*\.(md5|sha\d+|crc|lock|incomplete|pyc|ds\.index|ds\.metadata|idx\.npy|idx\.info)
        | [^/]*(_indexmap_[^/]*|-(document|sample|shuffle)_index)\.npy
    )$""",
    re.VERBOSE,
)
_CARD = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors|dataset_?card|datasheet)"
    r"([-_.][\w.-]*)?"
)
_PROSE = {".md", ".rst", ".txt", ".html", ".htm", ".svg", ".bib", ".cff", ".log"}
_SCRIPTS = {".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".jinja"}
_BUILD_FILES = {"makefile", "dockerfile", "requirements", "cmakelists"}
_FEW = 5


def without_sidecars(listing: Listing) -> Listing:
    """Returns the files that hold data. It raises if most are in a format that is not read."""
    files = _in_saved_order(listing)
    files = {name: file for name, file in files.items() if not _NEVER_DATA.search(name.lower())}
    foreign = {name: found for name, file in files.items() if (found := foreign_format(file))}
    unread = [name for name, found in foreign.items() if found != MEDIA]
    kinds = {name: kind_of(file) for name, file in files.items() if name not in foreign}
    text = {name for name, kind in kinds.items() if kind == "text"}
    cards = {name for name in text if _is_card(files[name])}
    scripts = {name for name in text if _is_script(files[name])}
    if shards := kinds.keys() - text:
        extras = cards | scripts | {name for name in text if _is_prose(files[name])}
        # Many documents beside a few tables may well be the data, so that is a mix.
        left_out = extras if len(extras - cards) <= max(_FEW, len(shards)) else cards
        left_out |= _beside_shards(shards, kinds)
    else:
        # A README and scripts are part of a manual or a source tree, but only come with a corpus.
        if rest := text - cards - scripts:
            is_corpus = len(scripts) <= _FEW and all(is_corpus_name(files[name]) for name in rest)
        else:
            is_corpus = len(scripts) <= len(unread)
        left_out = cards | scripts if is_corpus else set()
    data = {name: files[name] for name in kinds if name not in left_out}
    if len(unread) > len(data) or (foreign and not data):
        kind_of(files[(unread or list(foreign))[0]])  # raises, naming the format
    return data


def _is_card(file: AnyPath) -> bool:
    stem, suffix, _ = split_name(file)
    # `LICENSE-MIT` is one, but `notice_2021.txt` is a document.
    is_plain = stem.isalpha() or "card" in stem or file.name[:4].isupper()
    return is_plain and suffix not in _SCRIPTS and bool(_CARD.fullmatch(stem))


def _is_script(file: AnyPath) -> bool:
    stem, suffix, _ = split_name(file)
    return suffix in _SCRIPTS or stem in _BUILD_FILES


def _is_prose(file: AnyPath) -> bool:
    _, suffix, is_compressed = split_name(file)
    return suffix in _PROSE and not is_compressed


def _beside_shards(shards: set[str], kinds: dict[str, str]) -> set[str]:
    """Returns Dolma's table of each token file's documents, and names that Spark would skip."""
    tables = {f"{name[:-4]}.csv.gz" for name in shards if kinds[name] == "npy"}
    private = {name for name in kinds if posixpath.basename(name).startswith("_")}
    return tables | (private if shards - private else set())


def _in_saved_order(listing: Listing) -> Listing:
    """In a folder from `save_to_disk`, `state.json` lists the Arrow files that are the dataset."""
    arrow_files = defaultdict[str, list[str]](list)
    for name in listing:
        if name.endswith(".arrow"):
            arrow_files[posixpath.dirname(name)].append(name)
    replaced: dict[str, list[str]] = {}
    for folder, names in arrow_files.items():
        state = listing.get(posixpath.join(folder, "state.json"))
        if state and (entries := read_json(state).get("_data_files")):
            saved = [posixpath.join(folder, entry["filename"]) for entry in entries]
            if absent := [name for name in saved if name not in listing]:
                raise MissingInput(f"{state}: it lists {absent[0]}, which is missing; copy it too")
            replaced |= {name: [] for name in names} | {names[0]: saved}
    return {each: listing[each] for name in listing for each in replaced.get(name, [name])}
