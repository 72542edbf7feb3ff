"""Renders a chat, and finds the assistant's replies in the text.

A reply runs from the end of its generation prompt through its end-of-turn token. Rendering the
chat up to each reply would give both offsets, but many templates rewrite earlier turns: Qwen3's
drops their reasoning, and Mistral's moves the system prompt. So each message is rendered with a
mark at its end, and two renderings are compared only from the last mark that they share.
"""

import os
import re
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from shoal.data.chat_template import ChatError, ChatTemplate, Message
from shoal.data.ingest.chats import ASSISTANT, Chat

ROLES = ("system", "user", ASSISTANT, "tool")
LEFT_OUT, UNENDED = "left_out_messages", "unended_replies"
_NONCE = secrets.randbelow(10**12)  # so that no text holds a mark already
_MARK = re.compile(rf"⟦{_NONCE}\.(\d+)\.(\d)⟧")  # a message's index, and which of its fields
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")


class Transcript(NamedTuple):
    text: str
    replies: list[range]  # of characters
    remarks: list[str]  # `LEFT_OUT` or `UNENDED`, once for each message that it is true of


class _Rendering(NamedTuple):
    text: str
    marks: dict[int, int]  # the offset at which each message's own text ends, by its index


class _Agreement(NamedTuple):
    span: range  # of the whole chat's text
    is_complete: bool  # it goes on to the end of the shorter rendering


class ReplyFinder:
    def __init__(self, template: ChatTemplate, special_tokens: Sequence[str]) -> None:
        self.template, self._eos = template, template.special_tokens.get("eos_token")
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def transcript(self, chat: Chat) -> Transcript:
        self._check(chat)
        marked, whole = self._with_marks(chat)
        has_mark = {n for n, message in enumerate(chat.messages) if marked.messages[n] != message}
        left_out = has_mark - whole.marks.keys()

        replies, remarks = [], [LEFT_OUT] * len(left_out)
        for index in (index for index in chat.replies if index not in left_out):
            prompt = self._agreement(marked, index, whole, True) if index else None
            start = _start(chat, index, whole, prompt)
            turn = self._agreement(marked, index + 1, whole)
            if not (turn.is_complete or index in whole.marks):
                raise _cannot_locate(index)
            rest = range(max(start, turn.span.start), turn.span.stop)
            end = self._end(whole, rest, bool(chat.messages[index].get("tool_calls")))
            remarks += [UNENDED] * (end == rest.start)
            replies.append(range(start, end))
        if not any(replies):
            raise ChatError("the chat template prints none of its replies; set data.chat_template")
        return Transcript(whole.text, replies, remarks)

    def _check(self, chat: Chat) -> None:
        """Many templates print any role as it is, so a mistyped one would go unnoticed."""
        source = self.template.source(has_tools="tools" in chat.variables)
        for number, role in enumerate((message["role"] for message in chat.messages), 1):
            if role not in ROLES and not _tests_for_role(source, role):
                raise ChatError(
                    f"message {number} has the unknown role {role!r}; use {', '.join(ROLES)}, "
                    "or another that the chat template names"
                )
        if not chat.replies:
            raise ChatError("the chat has no assistant reply to learn from; add one or remove it")

    def _with_marks(self, chat: Chat) -> tuple[Chat, _Rendering]:
        """Marks fewer messages, or none, if the marks change what the template prints."""
        text = self.template.render(chat.messages, **chat.variables)
        for chosen in (range(len(chat.messages)), chat.replies):
            messages = [_marked(m, n) if n in chosen else m for n, m in enumerate(chat.messages)]
            if (whole := self._render(marked := chat._replace(messages=messages))).text == text:
                return marked, whole
        return chat, _Rendering(text, {})

    def _render(self, chat: Chat, count: int | None = None, prompt: bool = False) -> _Rendering:
        rendered = self.template.render(chat.messages[:count], prompt, **chat.variables)
        text, *rest = _MARK.split(rendered)
        first: dict[tuple[int, str], int] = {}  # a tool's name may come again with its result
        for index, field, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            first.setdefault((int(index), field), len(text))
            text += following
        return _Rendering(text, {index: offset for (index, _), offset in first.items()})

    def _agreement(
        self, chat: Chat, count: int, whole: _Rendering, prompt: bool = False
    ) -> _Agreement:
        """Compares the rendering of the first `count` messages with that of all."""
        is_all = count == len(chat.messages)
        part = whole if is_all else self._render(chat, count, prompt)
        shared = ((part.marks[n], whole.marks[n]) for n in part.marks.keys() & whole.marks.keys())
        own, start = max(shared, default=(0, 0))
        tail = part.text[own:]
        same = len(os.path.commonprefix([tail, whole.text[start : start + len(tail)]]))  # noqa: RUF071
        return _Agreement(range(start, start + same), same == len(tail))

    def _end(self, whole: _Rendering, rest: range, calls_tools: bool) -> int:
        """Finds the end of the end-of-turn token. `rest` is the turn after the reply's own text."""
        text = whole.text
        if tokens := list(self._special.finditer(text, rest.start, rest.stop)):
            usual = tokens[-1] if calls_tools else tokens[0]  # a call has special tokens of its own
            return next((token for token in tokens if token[0] == self._eos), usual).end()
        # A turn may end differently when another follows: gpt-oss's does, and GLM's only then.
        if (token := self._special.search(text, rest.start)) and token.start() <= rest.stop:
            return token.end()
        return rest.start + (len(text[rest.start : rest.stop].rstrip()) or len(rest))


def _start(chat: Chat, index: int, whole: _Rendering, prompt: _Agreement | None) -> int:
    if prompt and prompt.is_complete:
        return prompt.span.stop
    # The prompt asks for more than a stored reply has, as R1's does with <think>, or there is none.
    content = (chat.messages[index].get("content") or "").strip()
    if content and whole.text.endswith(content, 0, end := whole.marks.get(index, 0)):
        return end - len(content)
    if prompt and index - 1 in whole.marks:  # <think> and <tool_call> agree as far as "<t"
        tag = _OPEN_TAG.search(whole.text, prompt.span.start, prompt.span.stop)
        return tag.start() if tag else prompt.span.stop
    raise _cannot_locate(index)


def _marked(message: Message, index: int) -> Message:
    """Marks the end of the content, and the name of the last tool that the message calls."""

    def with_mark(fields: Message, key: str) -> Message:
        if not (isinstance(text := fields.get(key), str) and (body := text.rstrip())):
            return fields
        mark = f"⟦{_NONCE}.{index}.{int(key == 'name')}⟧"
        return {**fields, key: body + mark + text[len(body) :]}  # so that it can still be trimmed

    if calls := message.get("tool_calls"):
        last = with_mark(calls[-1], "name")
        if isinstance(last.get("function"), dict):
            last = {**last, "function": with_mark(last["function"], "name")}
        message = {**message, "tool_calls": [*calls[:-1], last]}
    return with_mark(message, "content")


def _tests_for_role(source: str, role: str) -> bool:
    """Looks for a comparison such as `message.role == "ipython"` or `role in ["a", "b"]`."""
    quoted = rf"""['"]{re.escape(role)}['"]"""
    return bool(re.search(rf"role\W*(==\s*|\bin\s*[\[(][^\])]*){quoted}", source))


def _cannot_locate(index: int) -> ChatError:
    return ChatError(
        f"the chat template rewrites the chat so that message {index + 1} cannot be found in it; "
        "split the chat into one record for each reply, or set data.chat_template"
    )
