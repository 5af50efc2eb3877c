"""Requests to an object store, through the asynchronous calls of its file system."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from contractile.storage.places.answers import (
    UNKNOWN,
    WHOLE,
    Answer,
    Version,
    range_header,
)
from contractile.storage.places.retries import BusyError, retried

_KEYS_IN_A_REQUEST = 1000
"""The most that S3 deletes at once."""
_REMOVALS_AT_ONCE = 64


async def get_from_s3(fs: Any, path: str, part: slice) -> Answer:
    """Make one GET. ``cat_file`` would send a HEAD first, and would drop the ETag."""
    bucket, key, version_id = fs.split_path(path)
    if not key:
        raise FileNotFoundError("it is a bucket")
    options = dict(fs.req_kw, Bucket=bucket, Key=key)
    if version_id:
        options["VersionId"] = version_id
    if part != WHOLE:
        options["Range"] = range_header(part)
    try:
        response = await fs._call_s3("get_object", **options)
    except OSError as error:
        refusal = getattr(error.__cause__, "response", None) or {}
        if refusal.get("Error", {}).get("Code") != "InvalidRange":
            raise
        return Answer(UNKNOWN if part.start else Version(0, None, None), b"")
    try:
        body = await response["Body"].read()
    finally:
        response["Body"].close()
    size = response.get("ContentRange", "").rpartition("/")[2] or len(body)
    return Answer(Version(int(size), response.get("ETag"), None), body)


def list_s3(fs: Any, path: str, recursive: bool) -> list[dict[str, Any]]:
    """List a folder. Where it is empty, ``ls`` and ``find`` would ask twice more."""
    from fsspec.asyn import sync

    delimiter = "" if recursive else "/"
    try:
        return list(sync(fs.loop, fs._lsdir, path, refresh=True, delimiter=delimiter))
    except FileNotFoundError:
        return []


def first_page_of_s3(fs: Any, prefix: str) -> dict[str, int] | None:
    """Return the sizes of the objects whose paths start so, if one request has all."""
    from fsspec.asyn import sync

    bucket, key, _ = fs.split_path(prefix)
    options = dict(fs.req_kw, Bucket=bucket, Prefix=key)
    try:
        page = sync(
            fs.loop, retried, partial(fs._call_s3, "list_objects_v2", **options)
        )
    except FileNotFoundError:
        return {}
    except PermissionError:  # A policy may allow listing only within a folder.
        return None
    if page.get("IsTruncated"):
        return None
    return {f"{bucket}/{x['Key']}": x["Size"] for x in page.get("Contents", ())}


async def remove_from_s3(fs: Any, paths: Sequence[str]) -> None:
    """Delete objects of one bucket. ``rm`` would list them, and ignore refusals."""

    async def delete(batch: Sequence[str]) -> None:
        keys = [{"Key": fs.split_path(path)[1]} for path in batch]
        bucket, what = fs.split_path(batch[0])[0], {"Objects": keys, "Quiet": True}
        answer = await fs._call_s3(
            "delete_objects", **fs.req_kw, Bucket=bucket, Delete=what
        )
        codes = {x.get("Code") for x in answer.get("Errors", ())} - {"NoSuchKey"}
        if codes - {"InternalError", "SlowDown"}:
            raise PermissionError(f"the store refuses to delete ({codes.pop()})")
        if codes:
            raise BusyError(f"the store has failed to delete ({codes.pop()})")

    for start in range(0, len(paths), _KEYS_IN_A_REQUEST):
        with contextlib.suppress(FileNotFoundError):  # There is no such bucket.
            await retried(partial(delete, paths[start : start + _KEYS_IN_A_REQUEST]))


async def remove(fs: Any, paths: Sequence[str]) -> None:
    """Delete objects, each by a request of its own."""

    async def delete(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await retried(partial(fs._rm_file, path))

    for start in range(0, len(paths), _REMOVALS_AT_ONCE):
        await asyncio.gather(*map(delete, paths[start : start + _REMOVALS_AT_ONCE]))


async def get(fs: Any, path: str, part: slice) -> Answer:
    """Get bytes from a store whose client does not say which version they are of.

    The version of a part is asked for after its bytes, so it shows any change that they
    may have. The first or last bytes, with which readers begin, need it before too.
    """
    if part == WHOLE:
        return Answer(UNKNOWN, await fs._cat_file(path))
    if part.start > 0:
        body = await fs._cat_file(path, start=part.start, end=part.stop)
        return Answer(await _version(fs, path), body)
    version = await _version(fs, path)
    wanted = range(version.size or 0)[part]
    if not wanted:
        return Answer(version, b"")
    body = await fs._cat_file(path, start=wanted.start, end=wanted.stop)
    if version.differs_from(await _version(fs, path)):
        raise OSError("it has changed while it was read")
    return Answer(version, body)


async def _version(fs: Any, path: str) -> Version:
    fs.invalidate_cache()
    facts = await fs._info(path)
    if facts["type"] == "directory":
        raise FileNotFoundError("it is a folder")
    tag, modified = (
        next((str(facts[key]) for key in keys if facts.get(key)), None)
        for keys in (("generation", "etag", "ETag"), ("mtime", "last_modified"))
    )
    return Version(facts["size"], tag, modified)
