"""Reads the special tokens and chat templates that a tokenizer's folder declares."""

from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from shoal.data.chat_template import DEFAULT
from shoal.errors import JobError
from shoal.pretrained.pins import local_path
from shoal.storage.text_io import open_text, read_json

CONFIG, TOKEN_MAP, TEMPLATE = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"


@dataclass(frozen=True)
class TokenizerConfig:
    settings: dict[str, Any]  # all of tokenizer_config.json
    special_tokens: dict[str, str]  # the text of each, by names such as eos_token
    chat_templates: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        settings, token_map = (
            read_json(folder / name) if (folder / name).exists() else {}
            for name in (CONFIG, TOKEN_MAP)
        )
        # transformers prefers the older file, unless the config is of the kind that replaced it.
        sources = (token_map, settings)[:: 1 if "added_tokens_decoder" in settings else -1]
        special_tokens = _special_tokens(sources[0]) | _special_tokens(sources[1])
        return cls(settings, special_tokens, _template_files(folder) or _templates_in(settings))


def token_text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    texts = {key: token_text(value) for key, value in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _template_files(folder: Path) -> dict[str, str]:
    files = {file.stem: file for file in sorted(folder.glob(NAMED_TEMPLATES))}
    if (folder / TEMPLATE).exists():
        files[DEFAULT] = folder / TEMPLATE
    return {name: read_template(file) for name, file in files.items()}


def _templates_in(settings: dict[str, Any]) -> dict[str, str]:
    given = settings.get("chat_template") or {}
    if isinstance(given, list):
        return {each["name"]: each["template"] for each in given}
    return {DEFAULT: given} if isinstance(given, str) else given


def load_chat_templates(name: str) -> dict[str, str]:
    """Returns the templates of `data.chat_template`: a file, or a tokenizer's folder or hub id."""
    path = local_path("data.chat_template", name, (CONFIG, TEMPLATE, NAMED_TEMPLATES))
    if path.is_dir():
        found = TokenizerConfig.read(path).chat_templates
    elif path.suffix.lower() == ".json":
        found = _templates_in(read_json(path))
    else:
        found = {DEFAULT: read_template(path)}
    if not found.get(DEFAULT):
        raise JobError(f"data.chat_template = {name!r} holds no chat template; name a .jinja file")
    return found


def with_templates(files: dict[str, bytes], templates: dict[str, str]) -> dict[str, bytes]:
    """Returns a tokenizer's files with `templates` in place of its own."""
    files = {name: content for name, content in files.items() if not fnmatch(name, NAMED_TEMPLATES)}
    for name, source in templates.items():
        file = TEMPLATE if name == DEFAULT else NAMED_TEMPLATES.replace("*", quote(name, safe=""))
        files[file] = source.encode()
    return files


def read_template(file: Path) -> str:
    with open_text(file) as text:
        return text.read()
