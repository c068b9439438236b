"""Futexes, which the lab keeps itself, so that a waiting thread costs nothing."""

from __future__ import annotations

import errno
import operator
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from nodes.kernel.linux import ptrace
from nodes.kernel.linux.memory import PAGE, mappings
from nodes.kernel.linux.syscalls import signed
from nodes.kernel.tracer.calls.clocks import MONOTONIC, REALTIME, read_time
from nodes.kernel.tracer.idling import Idle
from nodes.kernel.tracer.tracee import Parked, TracedCall, TracedProcess
from nodes.verbs.memory import MemoryFault

_WAIT, _WAKE, _REQUEUE, _CMP_REQUEUE, _WAKE_OP, _LOCK_PI, _UNLOCK_PI = 0, 1, 3, 4, 5, 6, 7
_TRYLOCK_PI, _WAIT_BITSET, _WAKE_BITSET, _LOCK_PI2 = 8, 9, 10, 13
_PRIVATE, _ON_REALTIME, _COMMAND = 0x80, 0x100, 0x7F
_ALL, _WAITERS, _OWNER = 0xFFFFFFFF, 1 << 31, (1 << 30) - 1
_WORD = struct.Struct("I")
_OPERATIONS = (lambda old, n: n, operator.add, operator.or_, lambda old, n: old & ~n, operator.xor)
_COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


@dataclass(eq=False)
class _Waiter:
    call: TracedCall
    address: int
    value: int
    bits: int
    key: Hashable = None
    locks: bool = False  # a priority-inheriting lock, which it owns when it wakes


def _read(call: TracedCall, address: int) -> int:
    if address & 3:
        raise OSError(errno.EINVAL, "a futex must be aligned")
    return int.from_bytes(call.read(address, 4), "little")


def _key(call: TracedCall, address: int) -> Hashable:
    """Another process may have a shared futex at another address, but not at another offset."""
    return (call.thread.process, address) if call.args[1] & _PRIVATE else address % PAGE


def _backing(call: TracedCall, address: int) -> Hashable:
    for mapping in mappings(call.tid):
        if mapping.start <= address < mapping.end and mapping.rights.endswith(b"s"):
            return mapping.file, mapping.offset + address - mapping.start
    return call.thread.process, address


class Futexes:
    def __init__(self) -> None:
        self._queues: dict[Hashable, dict[_Waiter, None]] = {}

    def futex(self, call: TracedCall) -> None:
        address, operation, value, _, other, last = call.args
        command, value, last = operation & _COMMAND, value & _ALL, last & _ALL
        if command in (_WAIT, _WAIT_BITSET):
            self._wait(call, _Waiter(call, address, value, _ALL if command == _WAIT else last))
        elif command in (_WAKE, _WAKE_BITSET):
            woken = self._wake(call, address, value, _ALL if command == _WAKE else last)
            call.idle = None if woken else Idle("futex")
            call.answer(woken)
        elif command in (_REQUEUE, _CMP_REQUEUE):
            self._requeue(call, last if command == _CMP_REQUEUE else None)
        elif command == _WAKE_OP:
            holds = _operate(call, other, last)
            woken = self._wake(call, address, value)
            call.answer(woken + (self._wake(call, other, call.args[3] & _ALL) if holds else 0))
        elif command in (_LOCK_PI, _LOCK_PI2, _TRYLOCK_PI):
            self._lock(call, command)
        elif command == _UNLOCK_PI:
            self._unlock(call)
        else:
            call.fail(errno.ENOSYS)

    def _wait(self, call: TracedCall, waiter: _Waiter) -> None:
        scheduler, operation = call.thread.scheduler, call.args[1]
        timeout = read_time(call, call.args[3]) if call.args[3] else None
        if timeout is not None and operation & _COMMAND != _WAIT:
            on_wall = operation & _ON_REALTIME or operation & _COMMAND == _LOCK_PI
            timeout -= scheduler.time(REALTIME if on_wall else MONOTONIC) or 0
        if not waiter.bits:
            raise OSError(errno.EINVAL, "the bitset is empty")
        deadline = scheduler.deadline(call, timeout)
        if _read(call, waiter.address) != waiter.value:
            call.fail(errno.EAGAIN)
        elif deadline is not None and deadline <= scheduler.tracer.now():
            scheduler.found_nothing(call, "another thread", partial(call.fail, errno.ETIMEDOUT))
        else:
            restart = ptrace.RESTART if deadline is None else ptrace.RESTART_UNLESS_HANDLED
            restart = ptrace.RESTART_ALWAYS if waiter.locks else restart
            wait = Parked(call, "another thread, on a futex", call.answer, restart, deadline)
            self._enqueue(waiter, _key(call, waiter.address))
            wait.on_end.append(partial(self._dequeue, waiter))
            scheduler.park(call.thread, wait, partial(call.fail, errno.ETIMEDOUT))

    def _enqueue(self, waiter: _Waiter, key: Hashable) -> None:
        waiter.key = key
        self._queues.setdefault(key, {})[waiter] = None

    def _dequeue(self, waiter: _Waiter) -> None:
        del (queue := self._queues[waiter.key])[waiter]
        if not queue:
            del self._queues[waiter.key]

    def _waiters(self, call: TracedCall, address: int, most: int, bits: int) -> list[_Waiter]:
        found, process, backing = [], call.thread.process, None
        for waiter in self._queues.get(_key(call, address), ()):
            if (waiter.call.thread.process, waiter.address) != (process, address):
                backing = backing or _backing(call, address)
                if _backing(waiter.call, waiter.address) != backing:
                    continue
            if waiter.bits & bits:
                found.append(waiter)
                if len(found) >= most:
                    break
        return found

    def _wake(self, call: TracedCall, address: int, most: int, bits: int = _ALL) -> int:
        for waiter in (woken := self._waiters(call, address, most, bits)):
            _answer(waiter)
            call.thread.has_woken = True
        return len(woken)

    def _requeue(self, call: TracedCall, expected: int | None) -> None:
        address, _, to_wake, to_move, other, _ = call.args
        if expected is not None and _read(call, address) != expected:
            raise OSError(errno.EAGAIN, "the futex has changed")
        waiters = self._waiters(call, address, signed(to_wake) + signed(to_move), _ALL)
        for waiter in waiters[: signed(to_wake)]:
            _answer(waiter)
        for waiter in waiters[signed(to_wake) :]:
            self._dequeue(waiter)
            waiter.address += other - address
            self._enqueue(waiter, _key(waiter.call, waiter.address))
        call.answer(len(waiters))

    def _lock(self, call: TracedCall, command: int) -> None:
        address = call.args[0]
        word = _read(call, address)
        if not word & _OWNER:
            call.write(address, _WORD.pack(word | call.tid))
            call.answer()
        elif word & _OWNER == call.tid or command == _TRYLOCK_PI:
            call.fail(errno.EDEADLK if word & _OWNER == call.tid else errno.EAGAIN)
        else:
            call.write(address, _WORD.pack(word | _WAITERS))
            self._wait(call, _Waiter(call, address, word | _WAITERS, _ALL, locks=True))

    def _unlock(self, call: TracedCall) -> None:
        address = call.args[0]
        if _read(call, address) & _OWNER != call.tid:
            raise OSError(errno.EPERM, "the lock is another's")
        heirs = self._waiters(call, address, 1, _ALL)
        call.write(address, _WORD.pack(heirs[0].call.tid | _WAITERS if heirs else 0))
        for heir in heirs:
            _answer(heir)
        call.answer()

    def wake_changed(self, process: TracedProcess) -> None:
        """At an exit or an exec, Linux clears the word for pthread_join, and frees robust locks."""
        shared = (queue for key, queue in self._queues.items() if isinstance(key, int))
        for waiter in [waiter for queue in shared for waiter in queue]:
            call = waiter.call
            try:
                word = _read(call, waiter.address)
            except MemoryFault:
                continue
            if waiter.locks and not word & _OWNER:
                call.write(waiter.address, _WORD.pack(word | call.tid))
                _answer(waiter)
            elif not waiter.locks and word != waiter.value:
                _answer(waiter)


def _answer(waiter: _Waiter) -> None:
    thread = waiter.call.thread
    thread.scheduler.tracer.guard(thread, waiter.call.answer)


def _operate(call: TracedCall, address: int, code: int) -> bool:
    """FUTEX_WAKE_OP's change to the second futex, and its test of the old value."""
    operand, bound = (signed((code >> at & 0xFFF) << 20) >> 20 for at in (12, 0))
    operation, comparison = code >> 28 & 7, code >> 24 & 15
    if operation >= len(_OPERATIONS) or comparison >= len(_COMPARISONS):
        raise OSError(errno.ENOSYS, "no such operation")
    old = _read(call, address)
    new = _OPERATIONS[operation](old, 1 << (operand & 31) if code >> 31 else operand)
    call.write(address, _WORD.pack(new & _ALL))
    return bool(_COMPARISONS[comparison](signed(old), bound))
