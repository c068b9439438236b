"""System call numbers, and a way to make the calls that some or all Pythons lack."""

import ctypes
import os
import platform
from functools import cache
from typing import Any, NamedTuple

# Name: (x86-64, arm64). arm64 lacks the older calls, and its numbers are untested.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "read": (0, 63),
    "write": (1, 64),
    "open": (2, None),
    "close": (3, 57),
    "stat": (4, None),
    "fstat": (5, 80),
    "lstat": (6, None),
    "poll": (7, None),
    "ioctl": (16, 29),
    "access": (21, None),
    "select": (23, None),
    "sched_yield": (24, 124),
    "pause": (34, None),
    "nanosleep": (35, 101),
    "alarm": (37, None),
    "setitimer": (38, 103),
    "connect": (42, 203),
    "accept": (43, 202),
    "sendto": (44, 206),
    "recvfrom": (45, 207),
    "sendmsg": (46, 211),
    "recvmsg": (47, 212),
    "bind": (49, 200),
    "listen": (50, 201),
    "socket": (41, 198),
    "wait4": (61, 260),
    "truncate": (76, 45),
    "getcwd": (79, 17),
    "chdir": (80, 49),
    "fchdir": (81, 50),
    "rename": (82, None),
    "mkdir": (83, None),
    "rmdir": (84, None),
    "creat": (85, None),
    "link": (86, None),
    "unlink": (87, None),
    "symlink": (88, None),
    "readlink": (89, None),
    "chmod": (90, None),
    "chown": (92, None),
    "gettimeofday": (96, 169),
    "ptrace": (101, 117),
    "rt_sigtimedwait": (128, 137),
    "rt_sigqueueinfo": (129, 138),
    "rt_sigsuspend": (130, 133),
    "utime": (132, None),
    "mknod": (133, None),
    "statfs": (137, 43),
    "prctl": (157, 167),
    "arch_prctl": (158, None),
    "setxattr": (188, 5),
    "getxattr": (191, 8),
    "lgetxattr": (192, 9),
    "listxattr": (194, 11),
    "llistxattr": (195, 12),
    "removexattr": (197, 14),
    "time": (201, None),
    "futex": (202, 98),
    "set_tid_address": (218, 96),
    "timer_settime": (223, 110),
    "clock_gettime": (228, 113),
    "clock_nanosleep": (230, 115),
    "epoll_wait": (232, None),
    "utimes": (235, None),
    "waitid": (247, 95),
    "inotify_add_watch": (254, 27),
    "openat": (257, 56),
    "mkdirat": (258, 34),
    "mknodat": (259, 33),
    "fchownat": (260, 54),
    "futimesat": (261, None),
    "newfstatat": (262, 79),
    "unlinkat": (263, 35),
    "renameat": (264, 38),
    "linkat": (265, 37),
    "symlinkat": (266, 36),
    "readlinkat": (267, 78),
    "fchmodat": (268, 53),
    "faccessat": (269, 48),
    "pselect6": (270, 72),
    "ppoll": (271, 73),
    "utimensat": (280, 88),
    "epoll_pwait": (281, 22),
    "timerfd_settime": (286, 86),
    "accept4": (288, 242),
    "inotify_init1": (294, 26),
    "rt_tgsigqueueinfo": (297, 240),
    "sendmmsg": (307, 269),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "sched_setattr": (314, 274),
    "renameat2": (316, 276),
    "seccomp": (317, 277),
    "memfd_create": (319, 279),
    "statx": (332, 291),
    "pidfd_send_signal": (424, 424),
    "pidfd_open": (434, 434),
    "openat2": (437, 437),
    "pidfd_getfd": (438, 438),
    "faccessat2": (439, 439),
    "epoll_pwait2": (441, 441),
    "fchmodat2": (452, 452),
}


class Architecture(NamedTuple):
    name: str
    audit: int  # as a seccomp filter sees it
    numbers: dict[str, int]


def _column(index: int) -> dict[str, int]:
    return {name: n for name, row in _NUMBERS.items() if (n := row[index]) is not None}


ARCHITECTURES = {
    "x86_64": Architecture("x86_64", 0xC000003E, _column(0)),
    "aarch64": Architecture("aarch64", 0xC00000B7, _column(1)),
}


@cache
def architecture() -> Architecture:
    """Raises KeyError on a machine that `require_support` refuses."""
    return ARCHITECTURES[platform.machine()]


@cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.syscall.restype = ctypes.c_long
    return library


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def _argument(value: Any) -> Any:
    if isinstance(value, bytearray):
        return ctypes.byref(ctypes.c_char.from_buffer(value))
    return ctypes.c_long(value) if isinstance(value, int) else value


def syscall(name: str, *arguments: Any) -> int:
    """Whole numbers are passed as registers, and anything else as a pointer."""
    number = architecture().numbers[name]
    result: int = libc().syscall(*map(_argument, (number, *arguments)))
    if result == -1:
        raise last_error()
    return result


def signed(value: int) -> int:
    """The C int in a register."""
    return ctypes.c_int(value).value
