import os
from types import SimpleNamespace

import pytest

from shoal import patching


def test_the_whole_environment_is_restored_even_after_an_error(monkeypatch):
    monkeypatch.setenv("SHOAL_CHANGED", "old")
    monkeypatch.setenv("SHOAL_UNSET", "old")
    before, seen = dict(os.environ), {}

    @patching.environment({"SHOAL_CHANGED": "new", "SHOAL_UNSET": None, "SHOAL_ADDED": ""})
    def block():
        seen.update(os.environ)
        os.environ["SHOAL_SET_INSIDE"] = "1"
        raise KeyError

    with pytest.raises(KeyError):
        block()
    assert (seen["SHOAL_CHANGED"], seen["SHOAL_ADDED"], "SHOAL_UNSET" in seen) == ("new", "", False)
    assert os.environ == before


def test_an_attribute_is_restored_and_a_missing_one_is_an_error():
    owner = SimpleNamespace(known=1)
    with patching.attribute(owner, "known", 2):
        assert owner.known == 2
    with pytest.raises(AttributeError), patching.attribute(owner, "renamed", 2):
        pass
    assert vars(owner) == {"known": 1}
