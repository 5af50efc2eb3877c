"""From a path or URL to the place of a file or folder, whether local or remote."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

from contractile.extras import require
from contractile.storage import urls
from contractile.storage.checks import explained
from contractile.storage.places.local import DRAFT, Local, Place, Stamp, digest
from contractile.storage.places.remote import Remote, Web, place_on
from contractile.storage.urls import WEB, is_url

__all__ = [
    "DRAFT",
    "Local",
    "Place",
    "Remote",
    "Stamp",
    "Web",
    "digest",
    "is_url",
    "lies_in",
    "local_path",
    "place",
    "place_on",
    "place_with",
    "using_options",
]

_FILE_URL = re.compile(r"file://(localhost(?=/))?|file:(?=/)")
_CLIENTS = {
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
}
"""For each scheme, the module that it needs and the extra that has it."""
_S3_CONNECTIONS = 100
"""As many as aiohttp allows by default. The default for S3 is 10."""
_OPTIONS: ContextVar[Mapping[str, Any] | None] = ContextVar("options", default=None)


@contextmanager
def using_options(
    options: Mapping[str, Any] | None, paths: Sequence[Any], caller: str
) -> Iterator[None]:
    """Give a user's ``storage_options`` to the file system of each URL in a block.

    A place keeps its file system, so the options go wherever the place goes.
    """
    if options is not None and not isinstance(options, Mapping):
        kind = type(options).__name__
        raise TypeError(f"{caller}: storage_options must be a dict, not {kind}")
    texts = (os.fsdecode(x) for x in paths if isinstance(x, str | bytes | os.PathLike))
    if options and not any(map(is_url, texts)):
        raise ValueError(f"{caller}: storage_options are for URLs, but none is given")
    token = _OPTIONS.set(options or _OPTIONS.get())
    try:
        yield
    finally:
        _OPTIONS.reset(token)


def place(path: str | os.PathLike[str]) -> Place:
    """Return the place for a path or URL as a user would type it."""
    text = os.fsdecode(path)
    if not text:
        raise ValueError("the path is empty")
    if not is_url(text):
        return Local(os.path.realpath(local_path(text)))
    scheme, mark, rest = text.partition("://")
    links = f"{scheme.lower()}{mark}{rest}".split("::")
    schemes = {link.partition("://")[0] for link in links}
    for scheme in sorted(schemes & _CLIENTS.keys()):
        require(*_CLIENTS[scheme])
    text = "::".join(links)
    if "?" not in text:
        text = text.rstrip("/")
    if text.startswith(WEB):
        return Web(text, _web_file_system())
    if any(x.startswith(("s3", "gs", "gcs")) and urls.password_of(x) for x in links):
        raise ValueError(
            f"{urls.redacted_url(text)} has credentials in its URL, which an object "
            "store does not take: set them in the environment or fsspec's configuration"
        )
    return place_on(*_file_system(text, schemes))


def place_with(path: str, options: Mapping[str, Any] | None) -> Place:
    """Return a place that has just these options, whatever ``using_options`` says."""
    token = _OPTIONS.set(options)
    try:
        return place(path)
    finally:
        _OPTIONS.reset(token)


def local_path(text: str) -> str:
    """Expand ``~``, and turn a ``file:`` URL into a path.

    The escapes of a URL are decoded, unless only the path as typed exists.
    """
    if found := _FILE_URL.match(text):
        typed = text[found.end() :]
        text = unquote(typed, errors="surrogateescape")
        if not os.path.lexists(text) and os.path.lexists(typed):
            text = typed
    return os.path.expanduser(text)


def _web_file_system() -> Any:
    """Return fsspec's, as the user has set it up, but following redirects as given."""
    import fsspec

    given = dict(_OPTIONS.get() or {})
    client = fsspec.filesystem("http", **given).client_kwargs
    given["client_kwargs"] = {"requote_redirect_url": False, **client}
    return fsspec.filesystem("http", **given)


def _file_system(url: str, schemes: set[str]) -> tuple[Any, str]:
    from fsspec.config import conf
    from fsspec.core import get_filesystem_class, url_to_fs

    get_filesystem_class(url.partition(":")[0])  # Its errors name the scheme alone.
    urls.redact_fsspec_logs()
    options = dict(_OPTIONS.get() or {})
    for scheme in schemes & {"http", "https"} if "%" in url else ():
        options[scheme] = {"encoded": True, **options.get(scheme, {})}
    if schemes <= {"s3", "s3a"}:
        configured = conf.get("s3", {}) | conf.get("s3a", {}) | options
        pool = {"max_pool_connections": _S3_CONNECTIONS}
        options["config_kwargs"] = pool | (configured.get("config_kwargs") or {})
    if "reference" in schemes:  # A cached instance has the references as they were.
        options["skip_instance_cache"] = True
    with explained(f"read {urls.redacted_url(url)}"):
        return url_to_fs(url, **options)


def lies_in(inner: str, outer: str) -> bool:
    """Whether one path or URL is the other, or something inside it."""
    inner, outer = (x if is_url(x) else str(place(x)) for x in (inner, outer))
    return f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/")
