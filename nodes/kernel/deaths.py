"""Which of a command's processes have crashed, even behind a shell that goes on."""

import os
import re
import signal
import stat
from contextlib import suppress

from msgspec import to_builtins

from nodes.base.env import Env
from nodes.base.stacks import Stack
from nodes.kernel.call import Call
from nodes.kernel.linux import procfs
from nodes.kernel.linux.ptrace import Signal
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.processes import ProcessTable
from nodes.kernel.stacks.endings import Endings, signal_name
from nodes.kernel.stacks.origins import WHOLE, Origins
from nodes.verbs.memory import MemoryFault

# A process that sends itself one of these has given up, as in abort. With any other it only obeys.
_FAULTS = "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP", "SIGXFSZ"
_REPORT = re.compile(rb"(?:ERROR|WARNING): (\w+Sanitizer: [^\n(]*?)(?: on |\s*[\n(])")
_UNDEFINED = re.compile(rb"runtime error: ")
_RUNTIME = re.compile(rb"/lib(?:clang_rt\.)?(?:a|t|l|m|ub|hwa)san[.-]")
_COLOURS = re.compile(rb"\x1b\[[0-9;]*m")
_LONGEST_REPORT, _FROM_TIMER = 4096, -2


class Deaths:
    """In real time the monitor's thread calls `signalled`."""

    def __init__(
        self, env: Env, processes: ProcessTable, origins: Origins, endings: Endings
    ) -> None:
        self._env, self._origins, self._endings = env, origins, endings
        self.closing = False
        self._processes = processes
        self._excused: dict[int, int] = {}  # by process, its latest signal if that was meant
        self._killed: set[int] = set()  # the targets of SIGKILL
        self._judged: set[int] = set()

    def signalled(self, tid: int, pid: int, sent: Signal, descriptor: int) -> None:
        """A thread is about to take a signal. `descriptor` is its last call's first argument."""
        if sent.number == signal.SIGPIPE:
            meant = _is_pipe(tid, descriptor)
        elif sent.code > 0 or sent.code == _FROM_TIMER or sent.number == signal.SIGALRM:
            meant = False  # the kernel has sent it, or we in its place
        else:
            meant = sent.sender != pid or signal_name(sent.number) not in _FAULTS
        self._excused[pid] = sent.number if meant else 0

    def kill(self, call: Call) -> None:
        """SIGKILL shows no sender, so its sending is trapped."""
        target = signed(call.args[0])
        if call.name == "pidfd_send_signal":
            target = procfs.pidfd_target(call.tid, target)
        self.excuse(target or -os.getpgid(call.tid))
        call.proceed()

    def kill_with_parent(self, call: Call) -> None:
        """PR_SET_PDEATHSIG"""
        self.excuse(self._processes.thread(call.tid).process.pid)
        call.proceed()

    def excuse(self, target: int) -> None:
        """A process, or a group as its negative."""
        self._killed.add(target)
        for pid in filter(str.isdigit, os.listdir("/proc")) if target < 0 else ():
            with suppress(ProcessLookupError):
                if target in (-1, -os.getpgid(int(pid))):
                    self._killed.add(int(pid))

    def ended(self, pid: int, status: int, name: str) -> None:
        if self.closing or not os.WIFSIGNALED(status) or pid in self._judged:
            return
        self._judged.add(pid)
        number = os.WTERMSIG(status)
        if number == signal.SIGKILL and pid in self._killed:
            return
        first = self._processes.first  # whose end is the command's own, and in its report
        if self._excused.get(pid) != number and not (first and first.pid == pid):
            died, stacks = signal_name(number), self._endings.of_process(pid)
            self._found(name, f"died of {died}", stacks, signal=died)

    def _found(self, program: str, what: str, stacks: list[Stack], **fields: str) -> None:
        self._env.counters["deaths"] += 1
        why, built = f"{program} {what}", to_builtins(stacks)
        self._env.log("kernel", "died", program=program, why=why, **fields, stacks=built)

    def wrote_error(self, call: Call) -> None:
        """A sanitizer may let its program go on, or end it with a status that a shell hides."""
        with suppress(MemoryFault):
            text = call.read(call.args[1], min(call.args[2], _LONGEST_REPORT))
            if b"Sanitizer: " in text or b"runtime error: " in text:
                self._judge_report(call, _COLOURS.sub(b"", text))
        call.proceed()

    def _judge_report(self, call: Call, text: bytes) -> None:
        tid = call.tid
        pid, found = self._processes.thread(tid).process.pid, _REPORT.search(text)
        if (found or _UNDEFINED.search(text)) and pid not in self._judged and _is_sanitized(tid):
            self._judged.add(pid)  # if it now aborts, that is the same fault
            report = found[1].decode(errors="replace") if found else "UndefinedBehaviorSanitizer"
            what = f"printed a report of {report}"
            stack = self._origins.of(call, WHOLE).stack(what)
            stacks = [] if all(frame.system for frame in stack.frames) else [stack]  # of leaks
            self._found(procfs.name(pid), what, stacks, report=report)


def _is_pipe(tid: int, descriptor: int) -> bool:
    """True also if that cannot be told, as when a handler raises the signal again."""
    with suppress(OSError):
        return not stat.S_ISSOCK(os.stat(f"/proc/{tid}/fd/{descriptor}").st_mode)
    return True


def _is_sanitized(tid: int) -> bool:
    """A program that only shows an old log, as cat may, has done nothing wrong."""
    with suppress(OSError), open(f"/proc/{tid}/maps", "rb") as maps:
        if _RUNTIME.search(maps.read()):
            return True
    with suppress(OSError), open(f"/proc/{tid}/exe", "rb") as program:
        return b"__sanitizer_" in program.read()  # clang links the runtime in
    return False
