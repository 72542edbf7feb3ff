"""Retries a call to a service that may be down for a while."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_WAIT_S = 1.0


def with_retries(
    call: Callable[[], T],
    is_transient: Callable[[BaseException], bool],
    timeout_s: float,
    before_retry: Callable[[BaseException], None] = lambda error: None,
) -> T:
    """Returns `call()`, retrying transient errors until `timeout_s` after the first of them.

    The clock starts at the first error, so a long transfer that breaks late is still retried.
    """
    try:
        return call()
    except Exception as error:
        if not (timeout_s and is_transient(error)):
            raise
    import tenacity  # most processes never need it

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_delay(timeout_s),
        wait=tenacity.wait_fixed(_WAIT_S),
        before_sleep=lambda attempt: before_retry(attempt.outcome.exception()),  # type: ignore[union-attr,arg-type]
        reraise=True,
    )
    return retrying(call)
