"""Sample data that needs no download, made from the installed Python's standard library."""

import ast
import hashlib
import json
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shoal.storage.paths import machine_cache

# Third-party code, and tests, some of which are in broken encodings on purpose.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_CHATS_FORMAT = 1
_SUMMARY_LENGTHS = range(20, 160)  # characters
_LONGEST_SIGNATURE = 60


def python_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for top in sorted(entry for entry in root.iterdir() if entry.name not in _NOT_LIBRARY):
        for file in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            if file.suffix == ".py" and _NOT_LIBRARY.isdisjoint(file.relative_to(root).parts):
                files.append(file)
    return files


def python_chats() -> list[Path]:
    """Returns a file of chats about the library's functions, which is made once for a machine."""
    root = Path(sysconfig.get_path("stdlib"))
    version = _digest(f"{_CHATS_FORMAT} {sys.version} {root}")[:12]
    file = machine_cache() / "samples" / f"python-chats-{version}.jsonl"
    if not file.exists():
        chats = (chat for module in sorted(root.glob("[a-z]*.py")) for chat in _chats(module))
        # In the order of their hashes, so that a held-out end is not all from one module.
        lines = sorted({json.dumps({"messages": chat}) + "\n" for chat in chats}, key=_digest)
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as partial:
            partial.writelines(lines)
        Path(partial.name).replace(file)
    return [file]


def _chats(module: Path) -> Iterator[list[dict[str, str]]]:
    """Asks what each public function does, and for some of them also how it is called."""
    for number, (name, function) in enumerate(_functions(ast.parse(module.read_bytes()).body)):
        first_paragraph = re.split(r"\n\s*\n", ast.get_docstring(function) or "")[0]
        if len(summary := " ".join(first_paragraph.split())) not in _SUMMARY_LENGTHS:
            continue
        turns = [f"What does `{module.stem}.{name}` do?", summary]
        signature = f"`{function.name}({ast.unparse(function.args)})`"
        if number % 8 == 0 and len(signature) <= _LONGEST_SIGNATURE:
            turns += ["What is its signature?", signature]
        roles = ("user", "assistant")
        yield [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(turns)]


def _functions(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield from _functions(node.body, f"{prefix}{node.name}.")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
