"""Compiled code on disk, so that each loop is compiled once for all processes.

What is read here is run. So the cache is used only where no other user can write.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from contractile.system.permissions import is_own, is_private

_CHECK_BYTES = 32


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


def _folder() -> Path:
    """Find the cache, with ops resolved so that what is checked is what is used."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(os.path.realpath(Path(chosen, "contractile")))
    return Path(os.path.realpath(platformdirs.user_cache_path("contractile")))
