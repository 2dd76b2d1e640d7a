"""Mapping a file that another program may write into, as `cp` over a loaded model does.

A plain mapping would then show the new bytes, or end the process with SIGBUS. Linux lets a file's owner take a lease on
it (fcntl(2)), which makes a writer's `open` wait. While it waits, a copy takes the place of the mapped pages.
"""

import ctypes
import mmap
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress

_POLL_SECONDS = 0.2
_MOVE_TO = 3  # MREMAP_MAYMOVE | MREMAP_FIXED

_lock = threading.Lock()
_leased: "weakref.WeakSet[LeasedFile]" = weakref.WeakSet()

if sys.platform == "linux":
    import fcntl

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = _libc.mremap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    _libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]


class LeasedFile(mmap.mmap):
    """A private mapping of a whole file, whose views keep their bytes whatever becomes of the file."""

    _descriptor: int
    _views: list[tuple[weakref.ref[memoryview], int, int]]

    @classmethod
    def of(cls, descriptor: int) -> "LeasedFile | None":
        """Map a file that is open for reading, or return None where no lease can protect it."""
        # A file system with no device of its own may be another machine's, whose writers no lease stops.
        if sys.platform != "linux" or not os.major(os.fstat(descriptor).st_dev):
            return None
        try:
            file = cls(descriptor, 0, access=mmap.ACCESS_COPY)
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, where SIGIO would kill
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:  # it is larger than the memory, another user's, or open for writing
            return None
        file._descriptor, file._views = os.dup(descriptor), []
        weakref.finalize(file, os.close, file._descriptor).atexit = False
        with _lock:
            _leased.add(file)
        threading.Thread(target=cls._watch, args=[weakref.ref(file)], name="sparsegate-lease", daemon=True).start()
        return file

    def view(self, offset: int, nbytes: int) -> memoryview | None:
        """Some of its bytes, or None once the lease has ended."""
        with _lock:
            if self not in _leased:
                return None
            view = memoryview(self)[offset : offset + nbytes]
            self._views.append((weakref.ref(view), offset - offset % mmap.PAGESIZE, offset + nbytes))
            return view

    def release(self) -> None:
        """Copy the pages that are still in use, and end the lease."""
        with _lock:
            if self not in _leased:
                return
            base = ctypes.addressof(ctypes.c_char.from_buffer(self))
            for view, start, end in self._views:
                if view() is not None:
                    _copy_in_place(base + start, end - start)
            _leased.remove(self)
            with suppress(BlockingIOError):  # the system has ended it already
                fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    @staticmethod
    def _watch(reference: "weakref.ref[LeasedFile]") -> None:
        while (file := reference()) is not None and file in _leased:
            if fcntl.fcntl(file._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                file.release()
            del file
            time.sleep(_POLL_SECONDS)


def release_leases() -> None:
    """Call this before mapped pages are written to: a write during their copy would be lost."""
    with _lock:
        files = list(_leased)
    for file in files:
        file.release()


def _copy_in_place(address: int, size: int) -> None:
    """Threads that are reading the pages notice nothing."""
    size += -size % mmap.PAGESIZE
    copy = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if copy == -1 or _libc.mremap(ctypes.memmove(copy, address, size), size, size, _MOVE_TO, address) == -1:
        raise OSError(ctypes.get_errno(), "A model's weights could not be copied out of their file")


if sys.platform == "linux":
    os.register_at_fork(before=release_leases)  # a child would have the pages, and no thread to watch them
