"""A scratch folder with a small disk of its own, in a network that has only loopback."""

import contextlib
import fcntl
import os
import pathlib
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator

DISK = pathlib.Path("disk")
JOB = DISK / "job"
_FILLER = DISK / "filler"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


@contextlib.contextmanager
def entered() -> Iterator[None]:
    """Makes it the current folder. No other program sees the disk or the network."""
    try:
        _unshare()
    except OSError as error:
        sys.exit(f"This needs root or user namespaces, to mount a small disk: {error}")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    # Not a TemporaryDirectory, which each forked process would remove at its exit.
    os.chdir(folder := tempfile.mkdtemp(prefix="meshloop-faults-"))
    try:
        DISK.mkdir()
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "faults", DISK], check=True)
        yield
    finally:
        subprocess.run(["umount", "--lazy", DISK], check=False)
        shutil.rmtree(folder)


def _unshare() -> None:
    user, group = os.getuid(), os.getgid()
    os.unshare(os.CLONE_NEWNS | os.CLONE_NEWNET | (os.CLONE_NEWUSER if user else 0))
    if user:
        maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
        for name, text in maps.items():
            pathlib.Path("/proc/self", name).write_text(text)


def fill_disk(spare_bytes: int) -> None:
    with _FILLER.open("wb", buffering=0) as file, contextlib.suppress(OSError):
        file.write(bytes(max(shutil.disk_usage(DISK).free - spare_bytes, 0)))


def free_disk() -> None:
    _FILLER.unlink(missing_ok=True)
