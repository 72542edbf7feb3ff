from hypothesis import given
from hypothesis import strategies as st

from shoal.data.corpus import Stratified


class Numbers(list):
    example = list.__getitem__


@given(st.integers(2, 300), st.floats(0.001, 0.999))
def test_a_stratified_split_takes_one_example_from_each_stratum_and_loses_none(size, fraction):
    parts = Stratified(Numbers(range(size))).split(fraction)
    trained, held_out = ([part.example(n) for n in range(len(part))] for part in parts)
    assert sorted(trained + held_out) == list(range(size))
    assert trained
    assert abs(len(held_out) - fraction * size) <= 1
    stratum = size / len(held_out)
    assert all(n * stratum - 1 <= each < (n + 1) * stratum for n, each in enumerate(held_out))
