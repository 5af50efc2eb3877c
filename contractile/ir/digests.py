"""Names for nodes that are the same in every process and every release.

Stopped jobs hold them, so a change to what goes into one needs a new ``VERSION``.
They hold no address, no Dask name, and nothing that only steers the planner.
"""

from __future__ import annotations

import hashlib

from contractile.ir.copies import is_copy
from contractile.ir.ops.base import Describe, Node
from contractile.ir.walking import in_order

VERSION = 2


class Digests:
    """Computes and remembers the digests of nodes.

    ``describe`` gives the text for a load, or for a call of a user's function.
    """

    def __init__(self, describe: Describe) -> None:
        self._describe = describe
        self._known: dict[Node, str] = {}

    def of(self, root: Node) -> str:
        for node in () if root in self._known else in_order([root], self._known):
            if is_copy(node):  # Saved work must suit plans with and without it.
                self._known[node] = self._known[node.operands[0]]
            elif node not in self._known:
                below = [self._known[x] for x in node.operands]
                facts = node.digest_facts(self._describe)
                parts = VERSION, node.shape, node.dtype.name, facts, below
                digest = hashlib.sha256(repr(parts).encode())
                self._known[node] = digest.hexdigest()[:24]
        return self._known[root]
