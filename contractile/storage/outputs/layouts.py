"""The chunks, shards and compression that a user asks of an output."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from contractile.contraction import Shape

Codec = dict[str, Any]
"""A codec as Zarr 3 describes it: its ``name`` and its ``configuration``."""

RECHUNKED = ", as rechunked"
"""Marks the identity of an output that has its chunks from ``rechunk``."""

_LEVELS = {"zstd": range(-7, 23), "gzip": range(10), "blosc": range(10)}
_USUAL_LEVELS = {"zstd": 1, "gzip": 4, "blosc": 5}
_BLOSC_NAMES = {"blosc": "zstd", "lz4": "lz4"}
_BLOSC_SHUFFLES = {0: "noshuffle", 1: "shuffle", 2: "bitshuffle"}


@dataclass(frozen=True)
class OutputLayout:
    """How an output's values are stored. The format chooses whatever is None."""

    chunks: Shape | None = None
    shards: Shape | None = None
    compressors: tuple[Codec, ...] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further keywords of ``zarr.create_array``, or HDF5's shuffle and fletcher32."""
    is_rechunked: bool = False
    """Whether the chunks are the array's own, and not an argument of ``store``."""

    @classmethod
    def of(
        cls,
        shape: Shape,
        chunks: Any = None,
        shards: Any = None,
        compression: Any = "auto",
        options: Mapping[str, Any] | None = None,
    ) -> OutputLayout:
        """Check the arguments of ``store``, for an array of this shape."""
        inner = None if _is_auto(chunks) else _sides("chunks", chunks, shape)
        outer = None
        if shards is not None:
            outer = _sides("shards", shards, shape, inner)
            if inner and any(a % b for a, b in zip(outer, inner, strict=True)):
                raise ValueError(
                    f"store: the shards {outer} must be multiples of the chunks {inner}"
                )
        return cls(inner or None, outer or None, _codecs(compression), options or {})

    @property
    def is_default(self) -> bool:
        return self == OutputLayout()

    def identity(self) -> str:
        """Return what a job's identity holds beside the cells. Records store it."""
        fields = {
            "chunks": self.shards and self.chunks,
            "compressors": self.compressors,
            **self.options,
        }
        given = {key: x for key, x in fields.items() if x is not None}
        text = f", {json.dumps(given, sort_keys=True, default=repr)}" if given else ""
        return text + (RECHUNKED if self.is_rechunked else "")


def _is_auto(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


def _sides(what: str, given: Any, shape: Shape, unit: Shape | None = None) -> Shape:
    """Give a length for each axis. -1 and None stand for all of it, in whole units."""
    sides = [given] * len(shape) if isinstance(given, Integral) else given
    if not isinstance(sides, list | tuple) or not all(
        x is None or (isinstance(x, Integral) and not isinstance(x, bool))
        for x in sides
    ):
        raise TypeError(
            f"store: {what} must be a length, or one for each axis, not {given!r}"
        )
    if len(sides) != len(shape) or any(x not in (None, -1) and x < 1 for x in sides):
        raise ValueError(f"store: the {what} {given!r} do not fit the shape {shape}")
    steps = unit or (1,) * len(shape)
    return tuple(
        max(1, -(-length // step)) * step if side in (None, -1) else int(side)
        for side, length, step in zip(sides, shape, steps, strict=True)
    )


def _codecs(given: Any) -> tuple[Codec, ...] | None:
    """Read ``compression=``.

    >>> _codecs("auto"), _codecs(None), _codecs("gzip:9")
    (None, (), ({'name': 'gzip', 'configuration': {'level': 9}},))
    """
    if given is None or given is False or given == "none":
        return ()
    if _is_auto(given):
        return None
    if isinstance(given, list | tuple):
        return tuple(map(_codec, given))
    return (_codec(given),)


def _codec(given: Any) -> Codec:
    if isinstance(given, str):
        return _named(given)
    if isinstance(given, Mapping) and "name" in given:
        return dict(given)
    if hasattr(given, "to_dict"):
        return dict(given.to_dict())
    # A codec of numcodecs, as Zarr 2 has them.
    config = given.get_config() if hasattr(given, "get_config") else {}
    if config.get("id") == "blosc":
        codec = _named(f"blosc:{config['clevel']}")
        shuffle = _BLOSC_SHUFFLES.get(config["shuffle"], "shuffle")
        codec["configuration"] |= {"cname": config["cname"], "shuffle": shuffle}
        return codec
    if config.get("id") in ("zstd", "gzip", "zlib"):
        return _named(f"{config['id']}:{config['level']}")
    raise TypeError(
        "store: compression must be a name such as 'zstd', a codec of Zarr 3, or "
        f"None, not {given!r}"
    )


def _named(text: str) -> Codec:
    word, _, number = text.lower().partition(":")
    name = "blosc" if word in _BLOSC_NAMES else "gzip" if word == "zlib" else word
    if name not in _LEVELS:
        raise ValueError(
            f"store: there is no compression {text!r}: use zstd, gzip, blosc, lz4 or "
            "none, with a level if you like, as in zstd:9"
        )
    levels = _LEVELS[name]
    if number and number not in map(str, levels):
        raise ValueError(
            f"store: the level of {word} goes from {levels[0]} to {levels[-1]}, so it "
            f"cannot be {number}"
        )
    level = int(number) if number else _USUAL_LEVELS[name]
    if name != "blosc":
        return {"name": name, "configuration": {"level": level}}
    settings = {"cname": _BLOSC_NAMES[word], "clevel": level}
    return {"name": name, "configuration": settings}
