"""Tries a request again after a failure that may pass."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

ATTEMPTS = 7
FIRST_WAIT = 0.1
"""The seconds before the second attempt, at most. Each later wait is twice as long."""
_LONGEST_ASKED_WAIT = 30.0
# The clients are optional, so their errors are known by the names of their classes.
_PASSING = frozenset(
    {"ClientConnectionError", "ClientPayloadError"}  # aiohttp
    | {"IncompleteReadError", "ReadTimeoutError", "ResponseStreamingError"}  # botocore
    | {"ConnectionError", "TimeoutError"}
)
_LASTING = frozenset({"ClientSSLError", "ServerFingerprintMismatch"})
# Jitter must not draw from the generator that the user may have seeded.
_JITTER = random.SystemRandom()


class BusyError(OSError):
    """A server has answered with a status that may pass."""

    wait = 0.0
    """The seconds that it has asked its client to wait."""


def may_pass(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status not in (501, 505))


async def retried(attempt: Callable[[], Awaitable[T]]) -> T:
    """Await a request until it succeeds, fails for good, or has had its attempts."""
    for number in range(ATTEMPTS - 1):
        try:
            return await attempt()
        except Exception as error:
            if not _is_passing(error):
                raise
            asked = error.wait if isinstance(error, BusyError) else 0.0
        backoff = FIRST_WAIT * 2**number * _JITTER.uniform(0.5, 1)
        await asyncio.sleep(max(backoff, min(asked, _LONGEST_ASKED_WAIT)))
    return await attempt()


def _is_passing(error: Exception) -> bool:
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "ClientResponseError" in kinds:
        return may_pass(getattr(error, "status", 0))
    return isinstance(error, BusyError) or bool(
        kinds & _PASSING and not kinds & _LASTING
    )
