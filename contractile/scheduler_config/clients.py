"""Finding the active Dask client, and connecting to a running scheduler."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import dask

if TYPE_CHECKING:
    from distributed import Client

_CONNECT_SECONDS = 5
_FILE_SECONDS = 2


def active_client() -> Client | None:
    """Return the client that ``x.compute()`` would use now, or None inside a task."""
    if "distributed" not in sys.modules:
        return None
    from distributed import Client

    chosen = dask.config.get("scheduler", None)
    if isinstance(chosen, str) and chosen.lower().endswith("distributed"):
        chosen = None
    if chosen is None:
        try:
            chosen = Client.current()
        except ValueError:
            return None
    client = getattr(chosen, "__self__", chosen)  # Dask also accepts `client.get`.
    if not isinstance(client, Client) or client.status == "closed" or _in_worker():
        return None
    return client


def _in_worker() -> bool:
    from distributed import get_worker

    try:
        get_worker()
    except ValueError:
        return False
    return True


@contextmanager
def connect(
    address: str | None = None, scheduler_file: str | None = None
) -> Iterator[Client]:
    """Connect to a running scheduler, which is left running afterwards.

    TLS keys come from Dask's configuration (``distributed.comm.tls``).
    """
    if address and not scheduler_file:
        client = _open_client(address)
    elif scheduler_file and not address:
        client = _open_client(_read_address(Path(scheduler_file).expanduser()))
    else:
        raise ValueError("give either a scheduler's address or a scheduler file")
    with client:
        yield client


def _read_address(path: Path) -> str:
    # Dask writes the file in place, so a scheduler that is starting may be half-way.
    deadline = time.monotonic() + _FILE_SECONDS
    while True:
        try:
            return str(json.loads(path.read_bytes())["address"])
        except FileNotFoundError:
            raise FileNotFoundError(
                f"scheduler file '{path}' does not exist: start the scheduler first, "
                "with 'dask scheduler --scheduler-file'"
            ) from None
        except (ValueError, KeyError, TypeError):
            if time.monotonic() > deadline:
                raise OSError(
                    f"'{path}' is not a Dask scheduler file: it holds no address"
                ) from None
        time.sleep(0.1)


def _open_client(address: str) -> Client:
    from distributed import Client
    from distributed.comm import get_address_host

    _check_keys(address)
    try:
        # A client given a malformed address stays half open, and blocks when collected.
        get_address_host(address)
        client = Client(address, timeout=_connect_timeout(), set_as_default=False)
    except (OSError, RuntimeError, ValueError) as error:
        advice = "check the address, and that the scheduler is running"
        if address.startswith("tls://"):
            advice += " and accepts the keys in distributed.comm.tls"
        raise ConnectionError(
            f"cannot connect to the Dask scheduler at {address}: {advice} "
            f"({error.__cause__ or error})"
        ) from error
    # A default client that fails to connect stays in Dask's configuration and breaks
    # every later computation, so the first client only tested the connection.
    client.close()
    return Client(address)


def _check_keys(address: str) -> None:
    names = ["distributed.comm.tls.ca-file", "distributed.comm.tls.client.cert"]
    missing = [name for name in names if not dask.config.get(name, None)]
    if missing and address.startswith("tls://"):
        raise ConnectionError(
            f"the Dask scheduler at {address} requires TLS, but Dask's configuration "
            f"does not set {' or '.join(missing)}"
        )


def _connect_timeout() -> float | str:
    """Return the user's timeout, or else one shorter than Dask's default of 30 s."""
    key = "distributed.comm.timeouts.connect"
    setting: float | str = dask.config.get(key)
    default = dask.config.get(
        key, None, config=dask.config.merge(*dask.config.defaults)
    )
    return _CONNECT_SECONDS if setting == default else setting
