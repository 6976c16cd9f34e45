"""Every call that Windows lacks. Without them there is no shared memory, and everything goes over TCP."""

import contextlib
import ctypes
import errno
import mmap
import os
import socket
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

HAS_SHARED_MEMORY = sys.platform == "linux"

_LOCK_SH, _LOCK_NB, _LOCK_UN = 1, 4, 8
_MADV_POPULATE_WRITE = 23


def map_file(path: Path, *, private: bool = False, allocate: bool = False, populate: int = 0) -> memoryview:
    """Maps a whole file until the result dies. Writes to a private mapping stay in this process.

    A file of up to `populate` bytes has all its pages mapped at once, which is far quicker than a fault for each.
    Python's own mmap would keep a descriptor open for as long, and users hold thousands of results.
    """
    if sys.platform == "linux":
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        try:
            size = os.fstat(descriptor).st_size
            if allocate:  # A full file system would otherwise be a SIGBUS at the first write.
                os.posix_fallocate(descriptor, 0, size)
            sharing = (mmap.MAP_PRIVATE if private else mmap.MAP_SHARED) | (
                mmap.MAP_POPULATE if size <= populate else 0
            )
            address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, sharing, descriptor, 0)
        finally:
            os.close(descriptor)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        mapping = (ctypes.c_char * size).from_address(address)
        weakref.finalize(mapping, _libc.munmap, address, size).atexit = False
        return memoryview(mapping)
    raise OSError("shared memory needs Linux")


def map_pages(address: int, size: int) -> None:
    """Maps a mapping's pages for writing, in half the time that their faults would take. An old kernel does nothing."""
    if sys.platform == "linux":
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)


def unmap_pages(address: int, size: int) -> None:
    """Takes the whole pages in a part of a shared mapping out of this process. Reading them maps them again."""
    if sys.platform == "linux":
        start = address + -address % mmap.PAGESIZE
        if (length := (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def page_flags(address: int, size: int) -> bytes:
    """What the kernel says of each page of a mapping: 64 bits, as its documentation of /proc/PID/pagemap has them."""
    if sys.platform == "linux":
        descriptor = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            return os.pread(descriptor, -(-size // mmap.PAGESIZE) * 8, address // mmap.PAGESIZE * 8)
        finally:
            os.close(descriptor)
    raise OSError("only Linux tells")


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock on a file until it is closed, or None if another holds it."""
    try:
        descriptor = os.open(path, os.O_RDWR)  # NFS locks only what is open for writing.
    except OSError:
        descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "win32":
            import msvcrt

            os.lseek(descriptor, 1 << 30, os.SEEK_SET)  # The lock lies past the end, so the file can still be read.
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return None
    return descriptor


def is_locked(descriptor: int) -> bool:
    """Whether another process holds `try_lock`'s lock on this file."""
    if sys.platform == "linux":
        if _flock(descriptor, _LOCK_SH | _LOCK_NB):
            return ctypes.get_errno() == errno.EWOULDBLOCK
        _flock(descriptor, _LOCK_UN)
    return False


def write_many(descriptor: int, buffers: Sequence[memoryview]) -> int:
    """Writes some of the buffers' bytes, and returns how many."""
    if sys.platform == "win32":
        return os.write(descriptor, b"".join(buffers))
    return os.writev(descriptor, buffers)


def sync_folder(path: Path) -> None:
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def raise_descriptor_limit() -> None:
    """ZeroMQ runs out of descriptors in silence, and each client takes two."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else hard), hard))


def keep_freed_memory() -> None:
    """Stops glibc from returning each large temporary array to the system, only to fault it in again."""
    if sys.platform == "linux" and hasattr(_libc, "mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        _libc.mallopt(trim_threshold, 16 << 20)
        _libc.mallopt(mmap_threshold, 8 << 20)


def trim_heap() -> None:
    """Has glibc return the free pages inside its heaps. By itself it returns only those at the top."""
    if sys.platform == "linux" and hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def send_datagram(address: str, message: bytes) -> None:
    """Sends to a Unix socket: a path, or an abstract name that starts with "@"."""
    if sys.platform == "win32":
        raise OSError("Windows has no Unix datagram sockets")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(1)
        sender.sendto(message, "\0" + address[1:] if address.startswith("@") else address)


def around_fork(*, before: Callable[[], None] = lambda: None, in_child: Callable[[], None] = lambda: None) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_child=in_child)


if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)
    _flock = ctypes.PyDLL(None, use_errno=True).flock  # Unlike `fcntl.flock`, this keeps the GIL and raises nothing.
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    _libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
