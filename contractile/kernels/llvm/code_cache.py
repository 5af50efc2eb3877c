"""Compiled code on disk, so that each loop is compiled once for all processes.

What is read here is run. So the cache is used only where no other user can write.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from contractile.system.permissions import is_own, is_private

MOST_BYTES = 32 * 2**20
"""The size of the cache, which is room for several thousand loops."""
_BLOCK_BYTES = 4096
_CHECK_BYTES = 32
# The name of a loop's file, or of a draft of it that a killed process left.
_OURS = re.compile(r"loop_[0-9a-f]{32}(\.\w+)?")
_chosen: str | None = None


def keep_in(folder: str | None) -> None:
    """Keep this process's cache in ``folder/contractile``, or in the user's cache."""
    global _chosen
    _chosen = folder


def read(name: str) -> bytes | None:
    """Return the saved code, or None if it is missing, damaged or not to be trusted."""
    folder = _folder()
    try:
        # A file may date from a time when the folder was open to others.
        if not (is_private(folder) and is_own(os.lstat(folder / name))):
            return None
        saved = (folder / name).read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(folder / name)  # The time of a file tells when it was last used.
    check, code = saved[:_CHECK_BYTES], saved[_CHECK_BYTES:]
    return code if check == hashlib.sha256(code).digest() else None


def write(name: str, code: bytes) -> None:
    """Save code if the folder is private and takes files. Workers may do so at once."""
    folder = _folder()
    with suppress(OSError):
        for level in (*reversed(folder.parents), folder):
            if not level.is_dir():
                level.mkdir(mode=0o700, exist_ok=True)
        if not is_private(folder):
            return
        descriptor, draft = tempfile.mkstemp(prefix=f"{name}.", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(hashlib.sha256(code).digest() + code)
            os.replace(draft, folder / name)
        finally:
            Path(draft).unlink(missing_ok=True)
        _trim(folder)


def _trim(folder: Path) -> None:
    """Delete the least recently used code, until the rest is within ``MOST_BYTES``.

    Other files are left alone, since the user may have chosen a folder that has some.
    """
    files = []
    for entry in os.scandir(folder):
        with suppress(OSError):  # Another process may be trimming too.
            if _OURS.fullmatch(entry.name):
                facts = entry.stat(follow_symlinks=False)
                size = max(facts.st_size, _BLOCK_BYTES)
                files.append((facts.st_mtime, size, entry.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > MOST_BYTES:
            Path(path).unlink(missing_ok=True)


def _folder() -> Path:
    """Find the cache, with links resolved so that what is checked is what is used."""
    import platformdirs  # It is installed only with the compiler.

    if _chosen:
        return Path(os.path.realpath(Path(_chosen, "contractile")))
    return Path(os.path.realpath(platformdirs.user_cache_path("contractile")))
