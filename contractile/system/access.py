"""Who may read a file or folder, as something to read from one and give to another."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from dataclasses import dataclass

from contractile.system.attributes import read_attribute, write_attribute

_ACL = "system.posix_acl_access"
_UNCHANGED = -1
_NO_MODES = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class Access:
    mode: int
    owner: int
    group: int
    acl: bytes | None = None
    """Linux's access control list. With one, the group's bits cap all its entries."""

    @classmethod
    def of(cls, path: str) -> Access:
        found = os.stat(path)
        mode = stat.S_IMODE(found.st_mode)
        if not stat.S_ISDIR(found.st_mode):
            mode &= ~(stat.S_ISUID | stat.S_ISGID)
        return cls(mode, found.st_uid, found.st_gid, read_attribute(path, _ACL))

    def give_to(self, path: str) -> None:
        """Give ``path`` this access, or less where the group or the list cannot be set.

        Only root can keep the owner. A file system without modes is left as it is.
        """
        if (before := Access.of(path)) == self:
            return
        for owner in (self.owner, _UNCHANGED):
            with contextlib.suppress(OSError):
                os.chown(path, owner, self.group)
                break
        is_exact = os.stat(path).st_gid == self.group
        if self.acl is not None:
            is_exact = is_exact and write_attribute(path, _ACL, self.acl)
        elif before.acl is not None:  # It was inherited from the folder.
            with contextlib.suppress(PermissionError):
                os.removexattr(path, _ACL)
        mode = self.mode
        if not is_exact:  # The group's bits would be for other people than before.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        try:
            os.chmod(path, mode)
        except OSError as error:
            if error.errno not in _NO_MODES:
                raise
