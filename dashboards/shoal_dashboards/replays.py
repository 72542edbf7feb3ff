"""The warning for a replayed step whose loss differs from its first pass."""

from typing import Any


def describe_difference(difference: dict[str, Any]) -> str:
    return (
        "step {step} had the loss {first}, and {again} when trained again on the same mesh; "
        "suspect faulty hardware, hosts of different kinds, or a trainer that is not repeatable"
    ).format(**difference)
