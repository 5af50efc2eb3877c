"""URLs without their secrets, for messages, plans, logs and the records of jobs.

A redacted URL still identifies its data. Credentials are left out, so it stays the same
when they are renewed. Any other value in the query may select the data, or may be a
secret under a name that we do not know, so it is replaced by a digest.
"""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Mapping
from urllib.parse import unquote

WEB = ("http://", "https://")

_START = re.compile(r"[A-Za-z][A-Za-z0-9+]+(::.*)?://")
_SCHEME = r"[A-Za-z][A-Za-z0-9+]+://"
# In a message a URL ends at a space, unless a query follows, or at the next of a chain.
_IN_TEXT = re.compile(
    rf"{_SCHEME}(?:(?:(?!://)[^?\n'\"])*\?(?=\S+=))?"
    rf"(?:(?!::{_SCHEME})\S)*[^\s'\"<>),.:;]"
)
_LINK = re.compile(rf"::(?={_SCHEME})")
# Users paste passwords with "/", "?" or "#" unescaped. Digits alone are a port.
_USER_INFO = re.compile(r"[^/?#]*@|[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*@")
_CREDENTIAL = re.compile(
    r"x-(amz|goog|oss)-.*|temp_url_.*|(aws|oss)?access_?key_?id|googleaccessid"
    r"|sig|signature|hmac|jwt|auth|authz|authorization|pass(word|wd)?|pwd"
    r"|(x[-_])?(api|access|auth|secret|subscription)[-_]?key|(client[-_]?)?secret"
    r"|_*((access|api|auth|bearer|id|oauth|private|security|session)[-_]?)?token_*"
)
_BESIDE_A_SIGNATURE = re.compile(
    r"expires?|expiry|exp|policy|key-pair-id|keyname|urlprefix"
    # The fields of Azure's shared access signatures.
    r"|s(v|s|rt|p|e|t|pr|ip|r|i|dd|es|cid|aoid|uoid|k(oid|tid|t|e|s|v))"
)
_HARMLESS = re.compile(r"[\w.-]+=(\d{0,6}|true|false)", re.IGNORECASE)
_SUSPECT = re.compile("key|code|pin|pass|secret|token|auth|sig", re.IGNORECASE)
_DIGEST = re.compile(r"~[0-9a-f]{16}")
_FSSPEC_LOGGERS = ("fsspec", "fsspec.http", "fsspec.cached", "fsspec.caching")


def is_url(text: str) -> bool:
    return _START.match(text) is not None and not text.startswith("file://")


def redacted(text: str) -> str:
    """Return a path, a URL or a message with the secrets of every URL removed.

    >>> redacted("http://me:PW@host/a.npy?id=1&X-Amz-Signature=SIG")
    'http://host/a.npy?id=1'
    >>> redacted("no answer from 'zip://a.npy::ftp://me:PW@host/a.zip'")
    "no answer from 'zip://a.npy::ftp://me@host/a.zip'"
    """
    return _IN_TEXT.sub(lambda found: redacted_url(found[0]), text)


def redacted_url(url: str) -> str:
    """Redact text that is one path or URL, and so may hold spaces."""
    return "::".join(map(_redacted_link, _LINK.split(url)))


def redacted_values(texts: Mapping[str, str]) -> dict[str, str]:
    return {key: redacted(str(text)) for key, text in texts.items()}


def password_of(url: str) -> str:
    """Return the password in a URL that is not chained, or an empty string."""
    found = _USER_INFO.match(url.partition("://")[2])
    return found[0][:-1].partition(":")[2] if found else ""


def redact_fsspec_logs() -> None:
    """Keep secrets out of the debug messages in which fsspec names each URL."""
    for name in _FSSPEC_LOGGERS:
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), None
    record.exc_info = None
    return True


def _redacted_link(url: str) -> str:
    scheme, mark, rest = url.partition("://")
    if not mark or scheme == "file":
        return url
    is_web = scheme.lower().endswith(("http", "https"))
    user = ""
    if found := _USER_INFO.match(rest):
        rest = rest[found.end() :]
        # On the web the name is often a token. Elsewhere it is an account or container.
        user = "" if is_web else found[0][:-1].partition(":")[0] + "@"
    path, _, query = rest.partition("?")
    if not is_web and "=" not in query:  # The question mark is a wildcard.
        return f"{scheme}://{user}{rest}"
    if is_web:  # A fragment is never sent.
        path, query = path.partition("#")[0], query.partition("#")[0]
    kept = "&".join(map(_redacted_field, _selecting(query)))
    return f"{scheme}://{user}{path}" + (f"?{kept}" if kept else "")


def _selecting(query: str) -> list[str]:
    """Return the fields of a query that are not known to be credentials."""
    fields = [(unquote(x.partition("=")[0]).lower(), x) for x in query.split("&") if x]
    is_signed = any(name in ("sig", "signature", "hmac") for name, _ in fields)
    return [
        field
        for name, field in fields
        if not _CREDENTIAL.fullmatch(name)
        and not (is_signed and _BESIDE_A_SIGNATURE.fullmatch(name))
    ]


def _redacted_field(field: str) -> str:
    name, mark, value = field.partition("=")
    if not value.strip("="):  # It may be a bare token, which base64 pads with "=".
        name, mark, value = "", "", field
    elif _HARMLESS.fullmatch(field) and not _SUSPECT.search(name):
        return field
    if _DIGEST.fullmatch(value):
        return field
    digest = hashlib.sha256(value.encode(errors="surrogateescape")).hexdigest()
    return f"{name}{mark}~{digest[:16]}"
