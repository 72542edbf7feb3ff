"""Tells the user what a prepared source holds, and all that Shoal added, dropped or cut."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from shoal.data.ingest.replies import LEFT_OUT, UNENDED

# What was counted while a source was prepared, and the notice for it.
_NOTICES = {
    "empty": "{:,} of its records or files are empty, and are left out",
    "padding": "{:,} tokens of padding are removed from its records",
    "other_padding": (
        "{:,} of its records begin or end in a run of one token, which is trained on; if it is "
        "padding, set data.pad_token"
    ),
    "title_rows": "{:,} rows above a CSV header are left out",
    "split_records": "{:,} of its records have the end token inside, where a new document begins",
    "separators": "{:,} end tokens stand in its text files, and each begins a new document",
    "special_tokens": "its text spells out special tokens {:,} times, and they are read as such",
    LEFT_OUT: "the chat template leaves out {:,} of its messages",
    UNENDED: "the chat template puts no end-of-turn token after {:,} of its replies",
    "without_targets": "{:,} of its records have no token to score, and are left out",
}


@dataclass
class Report:
    """`counts` also has `documents`, `tokens`, `scored`, and the keys that are read below."""

    seq_len: int
    counts: Counter[str] = field(default_factory=Counter)
    kinds: set[str] = field(default_factory=set)  # of its records
    first_skipped: str | None = None
    longest: int = 0  # record
    is_estimate: bool = False  # some counts come from samples of large token files
    holds_out_tail: bool = False

    def notices(self) -> Iterator[str]:
        counts = self.counts
        if skipped := counts["skipped"]:
            records = "1 bad record is" if skipped == 1 else f"{skipped:,} bad records are"
            yield f"{records} skipped, the first at {self.first_skipped}"
        if "text with an alternative" in self.kinds:
            yield (
                "its records have messages or input_ids beside their text, and only the text is "
                "read; to train on those instead, set data.column"
            )
        shown = counts - Counter(special_tokens=counts["separators"])
        yield from (text.format(shown[key]) for key, text in _NOTICES.items() if shown[key])
        if counts["cut"]:
            dropped = (
                f". Parts with nothing to score, {counts['dropped_tokens']:,} tokens, go unread"
            )
            yield (
                f"{counts['cut']:,} of its {counts['documents']:,} "
                f"{'chats' if 'chat' in self.kinds else 'records'} do not fit in data.seq_len = "
                f"{self.seq_len} and are cut into parts, which do not see each other; the longest "
                f"needs {self.longest - 1}" + dropped * bool(counts["dropped_tokens"])
            )

    @property
    def padding_share(self) -> float:
        """The share of all examples' positions that holds no token."""
        positions = self.counts["examples"] * (self.seq_len + 1)
        return self.counts["row_padding"] / positions if positions else 0.0

    def summary(self) -> str:
        counts, about = self.counts, "about " * self.is_estimate
        text = f"{about}{_number(counts['documents'], 'document')}, "
        text += f"{_number(counts['tokens'], 'token')}, {about}{counts['scored']:,} scored"
        added = [(counts[f"{end}_tokens"], f"{end} token") for end in ("start", "end")]
        if words := " and ".join(_number(*each) for each in added if each[0]):
            text += f"; {words} added"
        text += f"; {_number(counts['examples'], 'sequence')}, {self.padding_share:.1%} padding"
        if held_out := counts["held_out_examples"]:
            how = "from the end" if self.holds_out_tail else "as a sample of the documents"
            text += f"; {held_out:,} held out {how}"
        return text


def _number(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
