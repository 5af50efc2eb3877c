"""Genotype files that are not read, each with the command that converts it."""

from __future__ import annotations

import posixpath
import shlex

from contractile.storage.checks import BadFileError, explained
from contractile.storage.formats.file_format import HEAD_BYTES, Probe
from contractile.storage.formats.gzipped import expanded_head
from contractile.storage.places import Place

MAGIC = b"\x6c\x1b"
_BY_SAMPLE, _BY_VARIANT = MAGIC + b"\0", MAGIC + b"\1"


def require_bed(place: Place) -> None:
    """Raise unless the file is a plain ``.bed`` in the order of its variants."""
    with explained(f"read {place}"), place.open() as file:
        probe = Probe(file.read(HEAD_BYTES), file)
        if probe.head.startswith(_BY_VARIANT):
            return
        head = expanded_head(probe)
    path = shlex.quote(str(place))
    stem = shlex.quote(posixpath.splitext(str(place))[0])

    def converted(option: str) -> str:
        return f"convert it with: plink2 {option} --make-bed --out converted"

    if head.startswith(_BY_VARIANT):
        cause = f"is gzipped: expand it with: gzip -dc {path} > expanded.bed"
        if place.name.endswith((".bed.gz", ".bed.bgz")):
            cause = f"is gzipped: expand it with: gzip -dc {path} > {stem}"
    elif head.startswith(_BY_SAMPLE):
        cause = f"is in the old order, by samples: {converted(f'--bfile {stem}')}"
    elif head.startswith(MAGIC) and len(head) > len(MAGIC):
        cause = f"is a PLINK 2 file: {converted(f'--pfile {stem}')}"
    elif head.startswith(b"##fileformat=VCF"):
        cause = f"is a VCF file: {converted(f'--vcf {path}')}"
    elif head.startswith(b"BCF"):
        cause = f"is a BCF file: {converted(f'--bcf {path}')}"
    elif head[16:20] == b"bgen":
        cause = f"is a BGEN file: {converted(f'--bgen {path} ref-unknown')}"
    else:
        cause = (
            "does not begin as PLINK's .bed does: it is truncated, or is another kind "
            "of file, such as a list of genomic intervals"
        )
    raise BadFileError(f"{place} {cause}")
