import os
import shutil

import pytest

import shoal
from shoal.compilation.cache import LIMIT_VARIABLE, CompilationCache, SignedStore, limit_bytes


def entries(folder):
    return sorted((folder / "entries").iterdir())


def test_an_entry_outlasts_the_object_that_wrote_it(tmp_path):
    CompilationCache(tmp_path, 1000).write("key", b"executable")
    cache = CompilationCache(tmp_path, 1000)
    assert (cache.read("key"), cache.read("other")) == (b"executable", None)


def test_any_flipped_bit_or_cut_is_a_miss_and_is_written_again(tmp_path):
    (cache := CompilationCache(tmp_path, 1000)).write("key", b"executable")
    [entry] = entries(tmp_path)
    whole = entry.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            entry.write_bytes(damaged)
            assert cache.read("key") is None
    cache.write("key", b"executable")
    assert entry.read_bytes() == whole


def test_an_entry_under_another_key_or_from_another_writer_is_a_miss(tmp_path):
    ours, theirs = SignedStore(tmp_path, b"our secret"), SignedStore(tmp_path, b"their secret")
    ours.write("a", b"first")
    theirs.write("a", b"planted")
    shutil.copy(ours.path("a"), ours.path("b"))
    assert (ours.read("a"), ours.read("b")) == (b"first", None)
    shutil.copy(theirs.path("a"), ours.path("a"))
    assert ours.read("a") is None


@pytest.mark.parametrize("spoil", [lambda f: f.chmod(0o644), lambda f: f.write_bytes(b"")])
def test_a_secret_that_is_exposed_or_damaged_is_replaced(tmp_path, spoil):
    (cache := CompilationCache(tmp_path, 1000)).write("key", b"old")
    [secret] = tmp_path.glob("secret-*")
    spoil(secret)
    assert cache.read("key") is None
    cache.write("key", b"new")
    assert (cache.read("key"), secret.stat().st_mode & 0o777) == (b"new", 0o600)


def test_the_least_recently_used_entries_make_room(tmp_path):
    cache = CompilationCache(tmp_path, 3500)
    for key in "abc":
        cache.write(key, bytes(1000))
        for entry in entries(tmp_path):  # the file system's clock is coarse
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    cache.read("a")
    cache.write("d", bytes(1000))
    cache.write("too large", bytes(4000))
    assert [key for key in ("a", "b", "c", "d", "too large") if cache.read(key)] == ["a", "c", "d"]
    assert sum(entry.stat().st_size for entry in entries(tmp_path)) <= 3500


def test_a_limit_of_zero_turns_the_cache_off(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path))
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    CompilationCache.of_this_machine().write("key", b"executable")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("given", ["-1", "4GB", "inf", "nan"])
def test_a_bad_limit_is_refused_by_name(monkeypatch, given):
    monkeypatch.setenv(LIMIT_VARIABLE, given)
    with pytest.raises(shoal.JobError, match=f"{LIMIT_VARIABLE} = '{given}'"):
        limit_bytes()
