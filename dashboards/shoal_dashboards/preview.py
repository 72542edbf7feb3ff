"""A job's data in the terminal."""

import re
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

_COUNTS = {
    "documents": "document(s)",
    "tokens": "token(s)",
    "scored_tokens": "scored",
    "examples": "example(s)",
}
_CHANGES = {
    "start_tokens_added": "start token(s) added",
    "end_tokens_added": "end token(s) added",
    "skipped_records": "bad record(s) skipped",
}


def show_preview(preview: dict[str, Any]) -> None:
    console = Console(highlight=False, soft_wrap=True)
    can_dim = bool(console.color_system)
    for source in preview["sources"]:
        console.print(Text(_printable(f"{source['split']}: {source['name']}"), "bold"))
        console.print(Text(f"  {', '.join(_figures(source))}"))
    for notice in preview["notices"]:
        console.print(Text(_printable(f"warning: {notice}"), "yellow"))
    if any("documents" in example for example in preview["examples"]):
        marked = "is dimmed" if can_dim else "is in [[double brackets]]"
        console.print(Text(f"\nText that carries no loss {marked}. A > begins each document."))
    for number, example in enumerate(preview["examples"], 1):
        console.print(Text(_printable(f"\nExample {number} of stage {preview['stage']}"), "bold"))
        for document in example.get("documents", ()):
            console.print(Text.assemble(("> ", "cyan"), *(_run(run, can_dim) for run in document)))
        for name, value in () if "documents" in example else example.items():
            console.print(Text(_printable(f"{name}: {value}")))


def _figures(source: dict[str, Any]) -> Iterator[str]:
    for key, noun in _COUNTS.items():
        is_rough = source.get("is_estimate") and key in ("documents", "scored_tokens")
        if source[key] is not None:
            yield f"{'about ' if is_rough else ''}{_counted(source[key], noun)}"
    yield from (_counted(source[key], noun) for key, noun in _CHANGES.items() if source.get(key))
    if "padding_share" in source:
        yield f"{source['padding_share']:.1%} padding"
    if source["epochs"] is not None:
        yield f"{source['epochs']:,.4g} epochs"
    elif source["examples"] is None:
        yield "its size is not known"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun.replace('(s)', '' if count == 1 else 's')}"


def _run(run: dict[str, Any], can_dim: bool) -> tuple[str, str]:
    text = _printable(run["text"])
    if run["scored"] or not text:
        return text, ""
    return (text, "dim") if can_dim else (f"[[{text}]]", "")


def _printable(text: str) -> str:
    """A corpus may hold escape sequences, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
