"""A repository on the Hugging Face hub, at one commit. Downloads go to the hub's usual cache."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, tqdm

from shoal.errors import MissingInput, first_line
from shoal.pretrained.location import Location
from shoal.storage import paths
from shoal.storage.bucket import Stat
from shoal.storage.paths import File
from shoal.storage.redaction import without_credentials
from shoal.storage.transfers import Advance, transferring


class Hub(Location):
    def __init__(self, about: str, name: str) -> None:
        """`name` is `owner/name`, with `@` and a branch, tag or commit unless it means `main`."""
        self._about, (self.repo_id, _, revision) = about, name.partition("@")
        with _explained(about):
            # This resolves the revision and lists the files, from the cache if the hub is away.
            snapshot = hf.snapshot_download(
                self.repo_id,
                revision=revision or None,
                allow_patterns=["config.json", "tokenizer_config.json"],
                tqdm_class=_bar(lambda _: None),
            )
        self._snapshot = Path(snapshot)
        self.commit = self._snapshot.name
        self._sizes = self._list()

    def matching(self, patterns: Collection[str]) -> list[str]:
        def matches(name: str, pattern: str) -> bool:
            return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)

        return [name for name in sorted(self._sizes) if any(matches(name, p) for p in patterns)]

    def file(self, name: str) -> File:
        if (cached := self._snapshot / name).exists() or name not in self._sizes:
            return cached
        url = hf.hf_hub_url(self.repo_id, name, revision=self.commit)
        return _HubFile(self._about, name, url, self._sizes[name])

    def fetch(self, patterns: Collection[str]) -> Path:
        names = [name for name in self.matching(patterns) if not (self._snapshot / name).exists()]
        with (
            _explained(self._about),
            transferring(f"Downloading {self.repo_id}", {n: self._sizes[n] for n in names}) as step,
        ):
            for name in names:  # on this thread, so that Ctrl-C need not wait for a file
                hf.hf_hub_download(self.repo_id, name, revision=self.commit, tqdm_class=_bar(step))
        return self._snapshot

    def _list(self) -> dict[str, int]:
        """Returns the size of each file. Offline, only the cached ones may be known."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            cached = hf.get_cached_repo_tree(self.repo_id, revision=self.commit)
            return {file.path: file.size for file in cached}
        files = paths.files_under(self._snapshot)
        self.remedy = "only its cached files are known, so try again when the hub can be reached"
        return {name: file.stat().st_size for name, file in files.items()}


@dataclass(frozen=True)
class _HubFile:
    about: str
    name: str
    url: str
    size: int

    def stat(self) -> Stat:
        return Stat(self.size, 0.0)

    def read_bytes(self, start: int, end: int) -> bytes:
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        options: dict[str, Any] = {
            "headers": build_hf_headers(headers=headers),
            "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT,
        }
        with _explained(self.about), http_stream_backoff("GET", self.url, **options) as response:
            hf_raise_for_status(response)
            # A mirror may ignore the range, and send the whole file.
            at, content = start if response.status_code == 206 else 0, bytearray()
            for chunk in response.iter_bytes():
                content += chunk[max(0, start - at) : end - at]
                if (at := at + len(chunk)) >= end:
                    break
        return bytes(content)


def _bar(advance: Advance) -> type[tqdm]:
    """Returns a progress bar for the hub's client that draws nothing, and passes the bytes on."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            advance(self.n)

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without this, a download through Xet would count each byte on a second bar too."""

        set_transfer_postfix_str = update_transfer

    return Bar


@contextmanager
def _explained(about: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises its own kinds and its HTTP library's
        reason = without_credentials(first_line(error))
        raise MissingInput(
            f"{about}: not a local path, and the hub did not serve it ({reason}); {_remedy(error)}"
        ) from None


def _remedy(error: Exception) -> str:
    match error:
        case errors.GatedRepoError():
            return "accept the model's terms on the hub, and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return "give one of its branches, tags or commits after the @"
        case errors.RepositoryNotFoundError():
            return "check the name, and set HF_TOKEN if the model is private"
        case OSError(errno=int()) if not isinstance(error, ConnectionError):
            return "set HF_HOME to a folder that can be written and has room"
    return "check the name and the network, or download it and give the folder"
