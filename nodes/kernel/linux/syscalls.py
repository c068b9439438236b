"""System call numbers, and a way to make the calls that some or all Pythons lack."""

import ctypes
import os
import platform
import re
from functools import cache
from mmap import mmap
from typing import Any, NamedTuple

from mypy_extensions import i64

# Each call with its number on x86-64, and on arm64, which lacks the older ones and is untested.
_NUMBERS = """
read=0/63 write=1/64 open=2 close=3/57 stat=4 fstat=5/80 lstat=6 poll=7 ioctl=16/29 readv=19/65
writev=20/66 access=21 select=23 sched_yield=24/124 pause=34 nanosleep=35/101 getitimer=36/102
alarm=37 setitimer=38/103 getpid=39/172 socket=41/198 connect=42/203 accept=43/202 sendto=44/206
recvfrom=45/207 sendmsg=46/211 recvmsg=47/212 bind=49/200 listen=50/201 getsockname=51/204
getpeername=52/205 setsockopt=54/208 clone=56/220 exit=60/93 wait4=61/260 kill=62/129 semop=65/193
msgsnd=69/189 msgrcv=70/188 fcntl=72/25 flock=73/32 truncate=76/45 getcwd=79/17 chdir=80/49
fchdir=81/50 rename=82 mkdir=83 rmdir=84 creat=85 link=86 unlink=87 symlink=88 readlink=89 chmod=90
chown=92 gettimeofday=96/169 getrusage=98/165 sysinfo=99/179 times=100/153 ptrace=101/117
setpgid=109/154 getppid=110/173 getpgrp=111 setsid=112/157 getpgid=121/155 getsid=124/156
rt_sigtimedwait=128/137 rt_sigqueueinfo=129/138 rt_sigsuspend=130/133 utime=132 mknod=133
personality=135/92 statfs=137/43 getpriority=140/141 setpriority=141/140 sched_setparam=142/118
sched_getparam=143/121 sched_setscheduler=144/119 sched_getscheduler=145/120
sched_rr_get_interval=148/127 prctl=157/167 arch_prctl=158 gettid=186/178 setxattr=188/5
getxattr=191/8 lgetxattr=192/9 listxattr=194/11 llistxattr=195/12 removexattr=197/14 tkill=200/130
time=201 futex=202/98 sched_setaffinity=203/122 sched_getaffinity=204/123 getdents64=217/61
set_tid_address=218/96 semtimedop=220/192 timer_create=222/107 timer_settime=223/110
timer_gettime=224/108 timer_delete=226/111 clock_gettime=228/113 clock_nanosleep=230/115
exit_group=231/94
epoll_wait=232 tgkill=234/131 utimes=235 mq_timedsend=242/182 mq_timedreceive=243/183 waitid=247/95
inotify_add_watch=254/27 migrate_pages=256/238 openat=257/56 mkdirat=258/34 mknodat=259/33
fchownat=260/54 futimesat=261 newfstatat=262/79 unlinkat=263/35 renameat=264/38 linkat=265/37
symlinkat=266/36 readlinkat=267/78 fchmodat=268/53 faccessat=269/48 pselect6=270/72 ppoll=271/73
get_robust_list=274/100 move_pages=279/239 utimensat=280/88 epoll_pwait=281/22
execve=59/221 eventfd2=290/19 set_robust_list=273/99 shutdown=48/210 mmap=9/222
close_range=436/436 getdents=78 sendfile=40/71 timer_getoverrun=225/109 clock_getres=229/114
timerfd_create=283/85
timerfd_settime=286/86 timerfd_gettime=287/87 accept4=288/242 inotify_init1=294/26
rt_tgsigqueueinfo=297/240 perf_event_open=298/241 recvmmsg=299/243 prlimit64=302/261
sendmmsg=307/269 getcpu=309/168 process_vm_readv=310/270 process_vm_writev=311/271 kcmp=312/272
sched_setattr=314/274 sched_getattr=315/275 renameat2=316/276 seccomp=317/277 getrandom=318/278
memfd_create=319/279 statx=332/291 rseq=334/293 pidfd_send_signal=424/424 io_uring_setup=425/425
pidfd_open=434/434 openat2=437/437 pidfd_getfd=438/438 faccessat2=439/439 epoll_pwait2=441/441
epoll_ctl=233/21 uname=63/160 getsockopt=55/209
munmap=11/215 brk=12/214 mremap=25/216 madvise=28/233 shmdt=67/197
mprotect=10/226 rt_sigaction=13/134 rt_sigprocmask=14/135 sigaltstack=131/132 lseek=8/62
pread64=17/67 fork=57 vfork=58 clone3=435/435 shmget=29/194 shmat=30/196 semget=64/190
msgget=68/186 mq_open=240/180 getuid=102/174 geteuid=107/175 getgid=104/176 getegid=108/177
dup2=33 dup3=292/24 unshare=272/97 execveat=322/281 futex_waitv=449/449 fchmodat2=452/452
"""


MILLISECONDS_AT = {"poll": 2, "epoll_wait": 3, "epoll_pwait": 3}
"""Which argument is a call's timeout."""
TIMEOUT_AT = {
    **dict.fromkeys(("ppoll", "rt_sigtimedwait"), 2),
    **dict.fromkeys(("futex", "epoll_pwait2", "semtimedop"), 3),
    **dict.fromkeys(("select", "pselect6", "mq_timedsend", "mq_timedreceive"), 4),
}
"""The same where that is a pointer, to the seconds and a fraction."""


class Architecture(NamedTuple):
    name: str
    audit: int  # as a seccomp filter sees it
    numbers: dict[str, int]


def _column(index: int) -> dict[str, int]:
    rows = re.findall(r"(\w+)=(\d+)/?(\d*)", _NUMBERS)
    return {name: int(numbers[index]) for name, *numbers in rows if numbers[index]}


ARCHITECTURES = {
    "x86_64": Architecture("x86_64", 0xC000003E, _column(0)),
    "aarch64": Architecture("aarch64", 0xC00000B7, _column(1)),
}


@cache
def architecture() -> Architecture:
    """Raises KeyError on a machine that `require_support` refuses."""
    return ARCHITECTURES[platform.machine()]


def number_of(name: str) -> int:
    """One that Linux refuses, on a machine that `require_support` does."""
    return architecture().numbers[name] if platform.machine() in ARCHITECTURES else -1


def call_name(number: int) -> str:
    names = (name for name, known in architecture().numbers.items() if known == number)
    return next(names, f"system call {number}")


@cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.syscall.restype = ctypes.c_long
    return library


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def address_of(buffer: bytearray | mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def as_argument(value: Any) -> Any:
    if isinstance(value, bytearray):
        return ctypes.byref(ctypes.c_char.from_buffer(value))
    return ctypes.c_long(value) if isinstance(value, int) else value


def syscall(name: str, *arguments: Any) -> int:
    """Whole numbers are passed as registers, and anything else as a pointer."""
    number = architecture().numbers[name]
    result: int = libc().syscall(*map(as_argument, (number, *arguments)))
    if result == -1:
        raise last_error()
    return result


@cache
def _with_registers() -> Any:
    function = libc()["syscall"]
    function.restype, function.argtypes = ctypes.c_long, [ctypes.c_long] * 7
    return function


def _call(number: i64, a: i64, b: i64, c: i64, d: i64, e: i64, f: i64) -> i64:
    """scripts/compiler.py puts the C library's own function in the place of this one."""
    result: int = _with_registers()(number, a, b, c, d, e, f)
    return result if result >= 0 else -ctypes.get_errno()


def raw(number: i64, a: i64, b: i64 = 0, c: i64 = 0, d: i64 = 0, e: i64 = 0, f: i64 = 0) -> int:
    """For the calls that every stop makes. An errno is given as its negative."""
    return _call(number, a, b, c, d, e, f)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def signed(value: int) -> int:
    """The C int in a register."""
    return (value + 0x80000000 & 0xFFFFFFFF) - 0x80000000
