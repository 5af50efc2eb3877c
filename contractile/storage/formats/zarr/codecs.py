"""Check that the codecs of a Zarr array are safe and installed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from contractile.storage import checks

_PACKAGES = {
    "crc32c": "google-crc32c",
    "grib": "kerchunk",
    "gribscan": "gribscan",
    "imagecodecs": "imagecodecs",
    "msgpack2": "msgpack",
    "pcodec": "pcodec",
    "zfpy": "zfpy",
}
"""The packages that bring codecs, by the first word of the codec's name."""


def require_codecs(metadata: Mapping[str, Any], label: str) -> None:
    """Raise for a codec that is missing or that unpickles.

    Zarr loads some codecs only for the first chunk, which would then seem damaged.
    """
    names = list(_codec_names(dict(metadata)))
    if any(name.endswith("pickle") for name in names):
        raise checks.pickled(f"each chunk of {label}")
    for name in names:
        if not _is_installed(name, metadata.get("zarr_format") == 2):
            word = name.removeprefix("numcodecs.").replace(".", "_").partition("_")[0]
            package = _PACKAGES.get(word, "that provides it")
            raise ImportError(
                f"{label} is encoded with the codec {name!r}, which is not installed "
                f"or not registered: install the package {package}"
            )


def _is_installed(name: str, is_format_2: bool) -> bool:
    from numcodecs import registry
    from zarr.registry import get_codec_class

    if is_format_2 or name.startswith("numcodecs."):
        name = name.removeprefix("numcodecs.")
        return name in registry.codec_registry or name in registry.entries
    try:
        get_codec_class(name)
    except (KeyError, ValueError):
        return False
    return True


def _codec_names(part: Any) -> Iterator[str]:
    """List the codecs that metadata names, with those inside a shard."""
    if not isinstance(part, dict):
        return
    for key in ("filters", "compressor", "codecs", "index_codecs"):
        codecs = part.get(key) or []
        for codec in codecs if isinstance(codecs, list) else [codecs]:
            if isinstance(codec, dict):
                yield str(codec.get("id") or codec.get("name"))
                yield from _codec_names(codec)
                yield from _codec_names(codec.get("configuration"))
            else:
                yield str(codec)
