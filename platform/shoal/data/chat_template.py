"""Renders conversations with a tokenizer's Jinja chat template, as transformers does."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from shoal.errors import JobError, first_line

Message = Mapping[str, Any]
DEFAULT, FOR_TOOLS = "default", "tool_use"


class ChatError(JobError):
    """A conversation cannot be rendered or scored. The caller knows its file and line."""


@dataclass(frozen=True)
class ChatTemplate:
    sources: Mapping[str, str]  # by name; most tokenizers have only the default
    special_tokens: Mapping[str, str]  # such as bos_token, which templates read as variables
    now: datetime | None = None  # what `strftime_now` prints; the clock's time by default

    def render(
        self, messages: Sequence[Message], add_generation_prompt: bool = False, **variables: Any
    ) -> str:
        """Returns the conversation as text. Templates may read `tools` and other variables."""
        variables = {"tools": None, "documents": None, **self.special_tokens, **variables}
        source = self.source(has_tools=variables["tools"] is not None)
        variables |= {
            "messages": [_without_nulls(message) for message in messages],
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": (self.now or datetime.now()).strftime,
        }
        try:
            return _compiled(source).render(variables)
        except jinja2.TemplateSyntaxError as error:
            raise ChatError(
                f"line {error.lineno} of the chat template is not valid Jinja ({error.message}); "
                "set data.chat_template to a sound one"
            ) from None
        except Exception as error:  # a template is a program, and may raise anything
            raise ChatError(
                f"the chat template refuses the conversation ({first_line(error)})"
            ) from None

    @property
    def fingerprint(self) -> str:
        """Covers the date only if a template prints it."""
        is_dated = any("strftime_now" in source for source in self.sources.values())
        recipe = sorted(self.sources.items()), sorted(self.special_tokens.items())
        return hashlib.sha256(repr((recipe, is_dated and self.now)).encode()).hexdigest()

    def source(self, has_tools: bool = False) -> str:
        name = FOR_TOOLS if has_tools and FOR_TOOLS in self.sources else DEFAULT
        if name not in self.sources:
            named = f", only ones named {', '.join(self.sources)}" if self.sources else ""
            raise ChatError(
                f"the tokenizer has no chat template{named}; set data.chat_template to a .jinja "
                "file, or to a model that has one"
            )
        return self.sources[name]


def _without_nulls(message: Message) -> Message:
    """Parquet gives each message every field, and templates test `"tool_calls" in message`."""
    return {key: value for key, value in message.items() if value is not None or key == "content"}


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}` blocks, with which some templates mark the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body, lineno=line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Replaces Jinja's own filter, which sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(source)
