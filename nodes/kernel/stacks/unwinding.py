"""Turns registers and the bytes of a stack into frames, with drgn. It reads only local files."""

import ctypes
import os
import re
import struct
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

import drgn

from nodes.base.stacks import Frame
from nodes.kernel.linux.ptrace import Registers
from nodes.kernel.linux.syscalls import architecture
from nodes.kernel.uverbs.shims import pushed_at

_MAPPING = re.compile(rb"^(\w+)-(\w+) ..(.). (\w+) \S+ \d+ +(/.*)$", re.MULTILINE)
_RUNTIME = re.compile(r"(ld-linux.*|lib(c|m|pthread|rt|dl|stdc\+\+|c\+\+|gcc_s|\w+san))\.so")
_RDMA_CORE = re.compile(r"lib(ibverbs|rdmacm|\w+-rdmav\d+)\.so")
_SYSTEM_SOURCE = re.compile(r"^/usr/(include|lib)/|/include/(infiniband|rdma|c\+\+)/|^/rustc/")
# push rbp; mov rbp, rsp; more pushes; sub rsp, N
_PROLOGUE = re.compile(
    rb"\x55\x48\x89\xe5((?:\x41?[\x50-\x57])*)(?:\x48\x83\xec(.)|\x48\x81\xec(....))?", re.DOTALL
)
_PLACE = re.compile(r"(.*)\n(.*):([1-9]\d*).*\n")  # as addr2line prints it
_RUST_START, _RUST_HASH = "__rust_begin_short_backtrace", re.compile(r"::h[0-9a-f]{16}$")
_ELF_TYPE, _FIXED = 16, 2  # where a file says that its addresses are absolute
_WORD = struct.Struct("Q")
_KEPT = "rbx", "rbp", "r12", "r13", "r14", "r15"  # across a call
_MOST_FRAMES = 48


class _Binary(NamedTuple):
    path: str
    base: int
    start: int  # of its code
    end: int
    offset: int  # of its code in the file
    version: int  # so that a binary that has been built anew is read anew


def unwind(maps: bytes, registers: Registers | tuple[int, int], memory: bytes) -> tuple[Frame, ...]:
    if architecture().name != "x86_64" or not memory:
        return ()
    if isinstance(registers, tuple):
        regs = Registers(rsp=registers[0], rip=registers[1])
    else:
        regs = Registers.from_buffer_copy(registers)
    return _unwinder(tuple(_binaries(maps))).unwind(regs, memory)


def _binaries(maps: bytes) -> Iterator[_Binary]:
    bases: dict[bytes, int] = {}
    for start, end, executable, offset, path in _MAPPING.findall(maps):
        if not int(offset, 16):
            bases[path] = int(start, 16)
        if executable == b"x" and path in bases:
            version = 0
            with suppress(OSError):
                version = os.stat(path).st_mtime_ns
            numbers = int(start, 16), int(end, 16), int(offset, 16)
            yield _Binary(os.fsdecode(path), bases[path], *numbers, version)


def _open_descriptors() -> set[int]:
    """The listing holds its own, which has been closed by now."""
    return {int(n) for n in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{n}")}


class _Unwinder:
    """For one set of binaries at their addresses, which in virtual time serves every run."""

    def __init__(self, binaries: tuple[_Binary, ...]) -> None:
        self._binaries = binaries
        self._loaded: set[_Binary] = set()
        self._frames: dict[tuple[int, int], list[Frame]] = {}
        self._start, self._memory = 0, b""
        self._program = program = drgn.Program(drgn.host_platform)
        program.set_enabled_debug_info_finders(["standard"])  # and not debuginfod
        program.add_memory_segment(0, (1 << 64) - 1, self._read)
        self._type = program.struct_type("pt_regs", ctypes.sizeof(Registers), ())

    def _read(self, address: int, count: int, offset: int = 0, physical: bool = False) -> bytes:
        if 0 <= (at := address - self._start) <= len(self._memory) - count:
            return self._memory[at : at + count]
        if binary := self._binary(address):
            with suppress(OSError), open(binary.path, "rb") as file:
                file.seek(address - binary.start + binary.offset)
                return file.read(count).ljust(count, b"\0")
        raise drgn.FaultError("not recorded", address)

    def _word(self, address: int) -> int:
        return int.from_bytes(self._read(address, _WORD.size), "little")

    def _binary(self, address: int) -> _Binary | None:
        return next((each for each in self._binaries if each.start <= address < each.end), None)

    def _load(self, binary: _Binary) -> None:
        self._loaded.add(binary)
        module = self._program.extra_module(binary.path, binary.base, create=True)
        module.address_range = binary.base, binary.end
        if _RUNTIME.match(os.path.basename(binary.path)):  # whose lines take seconds to load
            module.debug_file_status = drgn.ModuleFileStatus.DONT_WANT
        before = _open_descriptors()
        try:
            module.try_file(binary.path, force=True)
            if module.wants_debug_file():
                self._program.load_module_debug_info(module)
        finally:  # drgn keeps its files open, and later commands must not inherit them
            for number in _open_descriptors() - before:
                with suppress(OSError):
                    os.set_inheritable(number, False)

    def unwind(self, regs: Registers, memory: bytes) -> tuple[Frame, ...]:
        self._start, self._memory = regs.rsp, memory
        frames: list[Frame] = []
        following: Registers | None = regs
        with suppress(Exception):  # as drgn raises for debug information that it cannot read
            for _ in range(_MOST_FRAMES):
                if following and len(frames) < _MOST_FRAMES:
                    following = self._follow(following, frames)
        return _trimmed(frames[:_MOST_FRAMES])

    def _follow(self, regs: Registers, frames: list[Frame]) -> Registers | None:
        """Adds frames for as long as drgn can find them. Gives the registers to go on from."""
        trace = self._program.stack_trace(
            drgn.Object.from_bytes_(self._program, self._type, bytes(regs))
        )
        inlined, known = (
            0,
            [frame for frame in islice(trace, _MOST_FRAMES) if "rip" in frame.registers()],
        )
        for number, frame in enumerate(known):
            pc = frame.pc - (not frame.interrupted)
            if not (binary := self._binary(pc)):
                # A call through a bad pointer has left its return address on top.
                if not (number or frames) and self._binary(self._word(regs.rsp)):
                    return self._caller(_registers(frame), 0)
                if frames or frame is known[-1]:
                    return None
                continue  # the vDSO and most code that is made at run time have frame pointers
            if not binary.version:  # its file has gone
                frames.append(_describe(frame, pc, binary))
                return None
            if binary not in self._loaded:
                self._load(binary)
                return _registers(frame, pc)
            if not any(self._read(pc, 16)):  # a shim, which lies where the file has only padding
                return self._caller(_registers(frame), pushed_at(frame.pc, binary.end))
            if (pc, inlined) not in self._frames:
                self._frames[pc, inlined] = _with_inlined(frame, pc, binary)
            frames += self._frames[pc, inlined]
            inlined = inlined + 1 if frame.is_inline else 0
        last = _registers(known[-1], pc)
        if not (regs.rbp or last.rbp) and (found := self._frame_pointer(last)):
            own = [one for n in range(len(trace)) for one in self._frames.get((pc, n), ())]
            while frames and frames[-1] in own:
                frames.pop()
            last.rbp = found
            return last
        return None

    def _caller(self, regs: Registers, pushed: int) -> Registers:
        regs.rip = self._word(regs.rsp + pushed) - 1
        regs.rsp += pushed + _WORD.size
        return regs

    def _frame_pointer(self, regs: Registers) -> int:
        """In real time rbp is not known. It points just below the function's return address."""
        try:
            start = self._program.symbol(regs.rip).address
        except LookupError:
            return 0
        if not (found := _PROLOGUE.search(self._read(start, 32))):
            return 0
        pushes = len(found[1].replace(b"\x41", b""))
        place: int = regs.rsp + 8 * pushes + int.from_bytes(found[2] or found[3] or b"", "little")
        while not self._binary(self._word(place + _WORD.size)):
            place += _WORD.size
        return place


_unwinder = lru_cache(maxsize=8)(_Unwinder)


def _registers(frame: drgn.StackFrame, pc: int = 0) -> Registers:
    known = frame.registers()
    kept = {name: known.get(name, 0) for name in _KEPT}
    return Registers(rip=pc or frame.pc, rsp=known.get("rsp", 0), **kept)


def _describe(frame: drgn.StackFrame, pc: int, binary: _Binary) -> Frame:
    library = re.sub(r"(\.so\.\d+)[.\d]+$", r"\1", os.path.basename(binary.path))
    function = frame.function_name or ""
    with suppress(LookupError):
        if not frame.is_inline and ((name := frame.symbol().name)[:2] == "_Z" or not function):
            function = _demangled(name.partition("@")[0])
    with suppress(LookupError):
        file, line, _ = frame.source()
        if line:
            return _in_source(function, file, line, library)
    return Frame(function, f"{library}+{pc - binary.base:#x}", "", 0, library, _is_system(library))


def _is_system(library: str) -> bool:
    return bool(_RUNTIME.match(library) or _RDMA_CORE.match(library))


def _in_source(function: str, file: str, line: int, library: str) -> Frame:
    file = os.path.normpath(file)
    system = _is_system(library) or bool(_SYSTEM_SOURCE.search(file))
    return Frame(function, f"{os.path.basename(file)}:{line}", file, line, library, system)


def _with_inlined(frame: drgn.StackFrame, pc: int, binary: _Binary) -> list[Frame]:
    """drgn misses what gcc has inlined into a lambda, so binutils is asked, if it is there."""
    outer, printed = _describe(frame, pc, binary), ""
    if outer.line and not frame.function_name:
        with suppress(OSError, subprocess.SubprocessError), open(binary.path, "rb") as file:
            address = pc if file.read(_ELF_TYPE + 1)[_ELF_TYPE] == _FIXED else pc - binary.base
            words = ["addr2line", "--inlines", "--functions", "-e", binary.path, hex(address)]
            printed = os.fsdecode(subprocess.run(words, capture_output=True, timeout=30).stdout)
    if len(places := _PLACE.findall(printed)) < 2:
        return [outer]
    # For a static function it may give the name of the one around it.
    names = [_demangled(name) for name, _, _ in places[:-1]]
    names = [*("" if name == outer.function else name for name in names), outer.function]
    return [
        _in_source(name, path, int(line), outer.library)
        for name, (_, path, line) in zip(names, places, strict=True)
    ]


def _trimmed(frames: list[Frame]) -> tuple[Frame, ...]:
    """Without the code that starts a program or a thread."""
    names = [_RUST_START if _RUST_START in frame.function else frame.function for frame in frames]
    for last, more in ((_RUST_START, 0), ("main", 1), ("__libc_start_main", 0)):
        if last in names:
            frames = frames[: names.index(last) + more]
            break
    while frames and frames[-1].system and not all(frame.system for frame in frames):
        frames.pop()
    return tuple(frames)


@cache
def _demangled(name: str) -> str:
    """Without its parameters."""
    with suppress(OSError):
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        demangle.restype = ctypes.c_char_p
        if name[:2] == "_Z" and (text := demangle(name.encode(), None, None, None)):
            name = _RUST_HASH.sub("", text.decode())
            return re.sub(r"\((?:[^()]|\([^()]*\))*\)( const)?$", "", name)
    return name
