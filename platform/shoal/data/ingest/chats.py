"""Checks the records that hold conversations, in the `messages` format."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shoal.data.chat_template import ChatError, Message
from shoal.data.ingest.records import Where

ASSISTANT = "assistant"
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_SET_BY_SHOAL = ("self", "messages", "add_generation_prompt")
_SHAREGPT_ROLES = {"human": "user", "gpt": ASSISTANT}
VARIABLE_COLUMNS = {"tools": list, "documents": list, "chat_template_kwargs": dict}


class Chat(NamedTuple):
    messages: list[Message]
    replies: list[int]  # the indices of the messages that carry loss
    variables: dict[str, Any]  # for the template, such as `tools`
    where: Where  # its file and line, for errors

    @property
    def size(self) -> int:
        """The characters of its messages, roughly."""
        return 1 + sum(len(str(message.get("content"))) for message in self.messages)

    def as_json(self) -> str:
        return json.dumps(self[:-1], ensure_ascii=False, default=str)


def holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def parse_chat(record: Mapping[str, Any], columns: Sequence[str], where: Where) -> Chat:
    """With two columns, a prompt and a completion, only the second's replies carry loss."""
    messages: list[Message] = []
    for column in columns:
        if not isinstance(given := decoded(record[column]), list):
            raise ChatError(f"{column!r} is {_shown(given)}; write a list such as [{_EXAMPLE}]")
        first = len(messages)
        messages += (_message(each, number) for number, each in enumerate(given, first + 1))
    replies = [
        index
        for index, message in enumerate(messages)
        if index >= first and message["role"] == ASSISTANT and message.get("weight") != 0
    ]
    chat = Chat(messages, replies, _variables(record), where)
    try:
        chat.as_json().encode()  # JSON can hold half of a surrogate pair
    except UnicodeError:
        raise ChatError("the chat is not valid Unicode; fix or remove it") from None
    return chat


def _message(given: Any, number: int) -> Message:
    about = f"message {number}"
    if not isinstance(given, dict):
        raise ChatError(f"{about} is {_shown(given)}; write it as {_EXAMPLE}")
    if "role" not in given and isinstance(sender := given.get("from"), str):  # ShareGPT's form
        rest = {key: value for key, value in given.items() if key not in ("from", "value")}
        given = {"role": _SHAREGPT_ROLES.get(sender, sender), "content": given.get("value"), **rest}
    if not isinstance(given.get("role"), str):
        raise ChatError(f"{about} has no role, only {_shown(list(given))}; write it as {_EXAMPLE}")
    if given.get("weight") not in (None, 0, 1):
        raise ChatError(f"{about} has the weight {_shown(given['weight'])}; give 0 or 1")
    calls, content = given.get("tool_calls") or [], given.get("content")
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise ChatError(f"the tool_calls of {about} are {_shown(calls)}; write a list of objects")
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        return given | {"content": "".join(part["text"] for part in content)}
    is_result = given["role"] == "tool" and content is not None  # a template may print it as JSON
    if not (isinstance(content, str) or is_result or (calls and content is None)):
        raise ChatError(
            f"the content of {about} is {_shown(content)}, where text belongs; fix or remove it"
        )
    return given


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def decoded(value: Any) -> Any:
    """Parquet cannot hold objects of varying shape, so data sets often store them as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _variables(record: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: decoded(record[name]) for name in VARIABLE_COLUMNS if record.get(name)}
    for name, value in found.items():
        if not isinstance(value, kind := VARIABLE_COLUMNS[name]):
            wanted = "a list" if kind is list else "an object"
            raise ChatError(f"{name!r} is {_shown(value)}; write {wanted}")
    variables = found.pop("chat_template_kwargs", {}) | found
    return {name: value for name, value in variables.items() if name not in _SET_BY_SHOAL}


def _shown(value: Any) -> str:
    return "null or missing" if value is None else reprlib.repr(value)
