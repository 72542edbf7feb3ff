"""Puts single cases of a parametrised test into a slower tier."""

import functools

import pytest

long = functools.partial(pytest.param, marks=pytest.mark.long)
extended = functools.partial(pytest.param, marks=pytest.mark.extended)
