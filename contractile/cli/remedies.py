"""The library's advice, such as "pass resume=True", as the command spells it.

A message also holds paths and names, which may look like anything. So only a whole
phrase of advice is changed, and never inside quotes, a list of names or what the user
typed. Advice in any other words keeps Python's spelling.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

_KEYWORD = re.compile(r"(?:overwrite|resume|job_id|memory|dtype|casting)=")
_QUOTED = r"""(?<![\w=])(['"])(?:\\.|(?!\1)[^\\])*\1"""
_LISTED = r"(?s)\bholds: .*"  # the names of a file's arrays
_ADVICE = re.compile(
    r"""
    \b(?P<verb>[Pp]ass|[Pp]ass\ a\ \w+|with|or|and|is)[ ]
    (?:
        (?P<switch>overwrite|resume)=True (?:\ \(--(?P=switch)\))?
      | (?P<option>job_id|memory|dtype|casting)= (?P<value>'[\w.]+')?
    )
    (?=[,.;]?(?:\s|$))
    """,
    re.VERBOSE,
)


def with_flags(message: str, typed: Sequence[str]) -> str:
    """Respell the advice in a message as flags. ``typed`` is the command line.

    >>> with_flags("pass resume=True (--resume), or memory='2GB'", [])
    "pass --resume, or --memory='2GB'"
    >>> with_flags("with job_id= .npy: pass job_id=", ["with job_id= .npy"])
    'with job_id= .npy: pass --job-id'
    """
    patterns = [_QUOTED, _LISTED, *(re.escape(name) for name in _names(typed))]
    kept = [found.span() for x in patterns for found in re.finditer(x, message)]

    def respell(advice: re.Match[str]) -> str:
        group = "switch" if advice["switch"] else "option"
        if any(start <= advice.start(group) < end for start, end in kept):
            return advice[0]
        flag = f"{advice['verb']} --{advice[group].replace('_', '-')}"
        return f"{flag}={advice['value']}" if advice["value"] else flag

    return _ADVICE.sub(respell, message)


def _names(typed: Sequence[str]) -> set[str]:
    """Return the components of the user's paths that could be mistaken for advice.

    Paths are split because a message may show one made absolute, or only its folder.
    """
    parts = (part for text in _spellings(typed) for part in re.split(r"[/\\:]", text))
    return {part for part in parts if _KEYWORD.search(part)}


def _spellings(typed: Sequence[str]) -> Iterable[str]:
    for word in typed:
        text = word.partition("=")[2] if word.startswith("--") else word
        yield text
        with suppress(OSError, ValueError):  # Not every word can be a path.
            yield os.path.abspath(os.path.expanduser(text))
            yield os.path.realpath(os.path.expanduser(text))
