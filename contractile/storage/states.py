"""The evidence by which one run tells that an input is what another run read.

A hash of the contents is the best evidence: it survives copying and touching, and no
change escapes it. It costs a pass over the file, so larger local inputs are known by
their change times, which no program can set back.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import cached_property

from contractile.storage.base import Source
from contractile.storage.checks import explained
from contractile.storage.places import Local, Place, Remote, Web, digest
from contractile.storage.places.local import ends_of
from contractile.system.writers import is_in_memory, make_writes_visible

ALWAYS_HASHED_BYTES = 2**24
"""The most that any job hashes of its local inputs, and of each file on the web."""
RESUMABLE_HASHED_BYTES = 2**30
"""The most that a job with ``resume=True`` hashes of its local inputs."""

_BYTES_PER_FILE = 2**15
"""Opening a file takes about as long as hashing this much."""
_HASHED = "contents "
_CHANGE_TIME = ", change time "
_ONLY_THE_CHANGE_TIME = (
    " (if the file was only moved, linked or given other permissions, set "
    "contractile.trust-times in the configuration of Dask)"
)


def places_of(source: Source) -> list[Place]:
    """List the files and folders that hold a source's values, beneath any cache."""
    if not isinstance(where := source.place, Remote):
        return [Local(path) for path in source.locations()]
    while isinstance(where, Remote) and (inner := where.original or where.archive):
        if where.is_references:
            break
        where = inner
    return [where]


class States:
    """The states of a job's sources, each of which is worked out at most once."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._fingerprints = {source: source.fingerprint() for source in sources}
        self._places = {
            source: places_of(source)[0]
            for source, text in self._fingerprints.items()
            if text is not None
        }
        self._local: dict[Place, _LocalFiles] = {}
        self._remote: dict[Place, str | None] = {}
        for source, where in self._places.items():
            with explained(f"read {source}"):
                if isinstance(where, Local) and where not in self._local:
                    self._local[where] = _LocalFiles(where)
                elif isinstance(where, Remote) and where not in self._remote:
                    self._remote[where] = remote_state(where)

    def fingerprint(self, source: Source) -> str | None:
        """Return ``source.fingerprint()``, as it was when the job began."""
        return self._fingerprints[source]

    def is_known(self, source: Source) -> bool:
        """Tell whether anything shows that a source has changed between runs."""
        where = self._places.get(source)
        return where is not None and bool(where in self._local or self._remote[where])

    def within(self, budget: int) -> dict[Source, str]:
        """Return each known state, with the smallest inputs hashed up to ``budget``."""
        hashed = set()
        for where, files in sorted(self._local.items(), key=lambda x: x[1].cost):
            budget -= files.cost
            if budget >= 0 or files.is_in_memory:
                hashed.add(where)
        return {
            source: self._state(source, where in hashed)
            for source, where in self._places.items()
            if self.is_known(source)
        }

    def comparable(self, source: Source, recorded: str, trust_times: bool) -> str:
        """Return a source's state in the form that an earlier run has recorded.

        With ``trust_times``, a state that differs only in its change time is the same.
        Without, it ends in advice, since it will be shown in a refusal.
        """
        state = self._state(source, recorded.startswith(_HASHED))
        before, now = (x.partition(_CHANGE_TIME)[0] for x in (recorded, state))
        if before != now or state == recorded:
            return state
        return recorded if trust_times else state + _ONLY_THE_CHANGE_TIME

    def _state(self, source: Source, hashed: bool) -> str:
        where = self._places[source]
        if source.values_digest:
            return _HASHED + source.values_digest
        if where in self._remote:
            return self._remote[where] or ""
        files = self._local[where]
        if hashed:
            with explained(f"read {source}"):
                return _HASHED + files.contents
        # The fingerprint of an archive's member knows nothing of the archive.
        is_direct = source.place in (None, where)
        written = self._fingerprints[source] if is_direct else where.state()
        return (
            f"size and modification time {digest(written)}{_CHANGE_TIME}{files.times}"
        )


class _LocalFiles:
    """A file, or all the files in a folder."""

    def __init__(self, where: Local) -> None:
        self._where = where
        self.cost, self.is_in_memory = 0, False
        times = hashlib.sha256()
        for path in files_in(where):
            make_writes_visible(path, stat := os.stat(path))
            self.cost += stat.st_size + _BYTES_PER_FILE
            self.is_in_memory |= is_in_memory(stat.st_dev)
            times.update(b"%d " % stat.st_ctime_ns)
        self.times = times.hexdigest()[:24]

    @cached_property
    def contents(self) -> str:
        return contents_of(self._where)


def files_in(where: Local) -> Iterator[str]:
    """Yield the file itself, or the files beneath the folder in a fixed order."""
    if not os.path.isdir(where.path):
        yield where.path
    for folder, subfolders, names in os.walk(where.path, followlinks=True):
        subfolders.sort()
        yield from (os.path.join(folder, name) for name in sorted(names))


def contents_of(where: Local) -> str:
    """Hash a file, or the names and contents of the files in a folder."""
    whole = hashlib.sha256()
    for path in files_in(where):
        name = path.removeprefix(where.path)
        whole.update(digest(name, _hash(path)).encode())
    return whole.hexdigest()[:24]


def _hash(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remote_state(where: Remote) -> str | None:
    """Return text that changes with the data, or None if only sizes are known."""
    if isinstance(where, Web):
        return _web_state(where)
    if where.is_references:  # The values lie in other files, anywhere.
        return None
    return where.listed().version


def _web_state(where: Web) -> str | None:
    size, etag, modified = where.version()
    # A time in whole seconds cannot tell two quick writes apart.
    if etag is None and size is not None and size <= ALWAYS_HASHED_BYTES:
        return _HASHED + hashlib.sha256(where.read_part(slice(None))).hexdigest()[:24]
    if etag is None and modified is None:
        return None
    # A token may have selected the file, and many ETags hold only its size and time.
    with where.open() as file:
        return f"version {digest(size, etag or modified, ends_of(file))}"
