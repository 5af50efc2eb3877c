"""A file layer that tells what a disk could hold if the power failed at any step.

It keeps only what POSIX promises. A file's bytes are safe once the file is flushed. A
change of names is atomic, and is safe once the folders that it touches are flushed.
Of everything else, any part may have reached the disk, in any order.
"""

import os
import random
import shutil
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

from contractile.storage import disk
from contractile.storage.places import DRAFT

_NAMING = ("replace", "rename", "unlink", "mkdir", "rmdir")


@dataclass
class Change:
    names: dict
    """By folder and name, the file that is now there, or None. Files are inodes."""
    unflushed: set


class Disk:
    """``images`` gets, as contents by path, what a crash may leave of ``root``.

    A flush is left out if a function named in ``skipping`` has asked for it.
    """

    def __init__(self, root, skipping=()):
        self.root, self.skipping = str(root), set(skipping)
        self.images, self.times = {}, {}
        self._rng, self._changes = random.Random(0), []
        # Held open, so that no inode is used twice and removed files can be read.
        self._open, self._folders = {}, set()
        self._top = self._hold(self.root)
        self._first = self._names = self._listing()
        self._safe = {x: self._contents(x) for x in self._open.keys() - self._folders}

    @contextmanager
    def recording(self):
        with ExitStack() as stack:
            for owner, name in [*((os, x) for x in _NAMING), (disk, "exchange")]:
                watched = self._watched(getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, watched))
            stack.enter_context(mock.patch.object(os, "fsync", self._flush))
            stack.callback(lambda: list(map(os.close, self._open.values())))
            yield
            self._notice()
            self.at_the_end = self._crash()

    def restore(self, image):
        shutil.rmtree(self.root)
        os.mkdir(self.root)
        for path, contents in image:
            if contents is None:
                os.mkdir(path)
                continue
            with open(path, "wb") as file:
                file.write(contents)
            os.utime(path, ns=(0, self.times[path]))

    def _watched(self, function):
        def watched(*arguments, **keywords):
            self._notice()
            result = function(*arguments, **keywords)
            self._notice()
            return result

        return watched

    def _flush(self, descriptor):
        frame = sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_qualname in self.skipping:
                return
        # The most is at stake just now, and a part of it is any earlier step.
        self._notice()
        self._crash()
        inode = os.fstat(descriptor).st_ino
        for change in self._changes:
            change.unflushed.discard(inode)
        if inode in self._open and inode not in self._folders:
            self._safe[inode] = self._contents(inode)

    def _notice(self):
        before, now = self._names, self._listing()
        names = {
            x: now.get(x) for x in {**before, **now} if before.get(x) != now.get(x)
        }
        if names:
            self._changes.append(Change(names, {folder for folder, _ in names}))
        self._names = now

    def _crash(self):
        pending = [change for change in self._changes if change.unflushed]
        some = [change for change in pending if self._rng.random() < 0.5]
        newest = {x for change in pending[-1:] for x in change.names.values()}
        marks = {x for (_, name), x in self._names.items() if name.startswith("done-")}
        fates = [self._dropped, self._torn, self._contents]
        images = [
            self._image([], self._dropped),
            self._image(pending, self._torn),
            self._image(pending, lambda x: fates[1 + (x in newest)](x)),
            self._image(pending[-1:], self._contents),
            # The journal has arrived whole, but not the values that it vouches for.
            self._image(pending, lambda x: fates[1 + (x in marks)](x)),
            self._image(some, lambda x: self._rng.choice(fates)(x)),
        ]
        self.images.update(dict.fromkeys(images))
        return images

    def _image(self, arrived, contents):
        names = dict(self._first)
        for change in self._changes:
            if not change.unflushed or any(change is x for x in arrived):
                names.update(change.names)

        def beneath(folder, path):
            for (parent, name), inode in sorted(names.items()):
                if parent != folder or inode is None or DRAFT.fullmatch(name):
                    continue
                inner = f"{path}/{name}"
                if inode in self._folders:
                    yield inner, None
                    yield from beneath(inode, inner)
                else:
                    self.times[inner] = os.fstat(self._open[inode]).st_mtime_ns
                    yield inner, contents(inode)

        return tuple(beneath(self._top, self.root))

    def _contents(self, inode):
        return os.pread(self._open[inode], 2**20, 0)

    def _dropped(self, inode):
        return self._safe.get(inode, b"")

    def _torn(self, inode):
        """At its new length and with a sound header, but with its old last third."""
        now = self._contents(inode)
        old, cut = self._dropped(inode).ljust(len(now), b"\0"), 2 * len(now) // 3
        return now[:cut] + old[cut : len(now)]

    def _listing(self):
        names, waiting = {}, [(self._top, self.root)]
        for folder, path in waiting:
            for entry in os.scandir(path):
                inode = names[folder, entry.name] = self._hold(entry.path)
                if inode in self._folders:
                    waiting.append((inode, entry.path))
        return names

    def _hold(self, path):
        inode = os.stat(path).st_ino
        if inode not in self._open:
            self._open[inode] = os.open(path, os.O_RDONLY)
            if os.path.isdir(path):
                self._folders.add(inode)
        return inode
