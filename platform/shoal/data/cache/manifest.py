"""A manifest: all that a host needs to know to read any example of one source."""

from pydantic import BaseModel

from shoal.data.cache.shards import Shard, TokenFile

Span = tuple[int, int]  # of the concatenated shards


class Manifest(BaseModel):
    shards: list[Shard | TokenFile]
    vocab_size: int
    end_tokens: tuple[int, ...] = ()  # they end documents in token files that have no index
    pad_token: int | None = None  # in token files of rows
    row_length: int | None = None  # each example is a row of this many tokens, if it is given
    train: list[Span] = []
    held_out: list[Span] = []

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)


def manifest_name(key: str) -> str:
    return f"manifests/{key}.json"
