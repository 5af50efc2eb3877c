"""The limits of this process's Linux control groups, versions 1 and 2.

Batch systems and systemd put a job deep in the tree, where a limit at any level
binds it. Dask reads only the top.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")

_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_MEMORY_USAGE = ("memory.current", "memory.usage_in_bytes")


def cores() -> int | None:
    """The tightest CPU quota, rounded up to whole cores."""
    quotas = []
    for group in _groups("cpu"):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:  # Without a quota only the period is a number.
            quotas.append(math.ceil(quota[0] / quota[1]))
    return min(quotas, default=None)


def memory_limit() -> int | None:
    """The tightest memory limit, in bytes."""
    return min((limit for _, limit in _memory_limits()), default=None)


def memory_left() -> int | None:
    """The bytes that can be allocated before some group reaches its limit."""
    return min(
        (max(0, limit - _memory_held(group)) for group, limit in _memory_limits()),
        default=None,
    )


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for group in _groups("memory"):
        if limits := _numbers(group, *_MEMORY_LIMITS):
            yield group, min(limits)


def _memory_held(group: Path) -> int:
    """Usage less cached file pages, which the kernel drops to make room."""
    words = _read(group / "memory.stat").split()
    stat = dict(zip(words[::2], words[1::2], strict=False))
    cached = sum(
        int(stat.get(f"total_{name}", stat.get(name, "0")))
        for name in ("active_file", "inactive_file")
    )
    return max(0, sum(_numbers(group, *_MEMORY_USAGE)) - cached)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of all groups above it."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(name.lstrip("/"))
            yield from (MOUNT / controllers / level for level in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in the files. "No limit" is written 'max' or -1, and is skipped."""
    words = (word for file in files for word in _read(group / file).split())
    return [int(word) for word in words if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
