"""Runs a user's class as a congestion control, and says where it went wrong."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

from nodes.base.errors import InputError, unknown
from nodes.link.congestion.control import USUAL_ACK_INTERVAL, CongestionControl

_METHODS = {
    "on_send": ("now", "size"),
    "on_ack": ("now", "rtt"),
    "on_loss": ("now",),
    "on_mark": ("now",),
    "on_cnp": ("now",),
}
_LEAST_RATE, _MOST_RATE = 1000, 1e15


def check_class(kind: object, args: Mapping[str, Any]) -> None:
    name = getattr(kind, "__name__", kind)
    if not (inspect.isclass(kind) and hasattr(kind, "on_send")):
        raise InputError(f"{name} must be a class with the method on_send(self, now, size)")
    for method in (method for method in dir(kind) if method.startswith("on_")):
        if method not in _METHODS:
            raise unknown(f"method of {name}", method, _METHODS)
        function, parameters = getattr(kind, method), ("self", *_METHODS[method])
        if inspect.iscoroutinefunction(function) or _misfit(function, *parameters):
            declared = f"def {method}({', '.join(parameters)})"
            raise InputError(f"{name}.{method} must be declared as `{declared}`")
    if why := _misfit(kind, "line_rate", **args):
        call = ", ".join(["line_rate", *(f"{key}=..." for key in args)])
        raise InputError(f"cannot call {name}({call}): {why}")


def _misfit(function: Callable[..., object], /, *args: object, **keywords: object) -> str:
    try:
        inspect.signature(function).bind(*args, **keywords)
    except (TypeError, ValueError) as error:
        return str(error)
    return ""


class UsersControl(CongestionControl):
    """Errors go to `fail`, since the verb or the packet that led here is not to blame."""

    def __init__(
        self,
        kind: type,
        args: Mapping[str, Any],
        fail: Callable[[BaseException], None],
        line_rate: int,
    ) -> None:
        self._kind, self._fail = kind, fail
        self._control: Any = None
        self._control = self._try("__init__", partial(kind, line_rate, **args))
        name = "ack_interval"
        interval = self._try(name, getattr, self._control, name, USUAL_ACK_INTERVAL)
        if isinstance(interval, Integral) and int(interval) > 0:
            self.ack_interval = int(interval)
        elif self._control is not None:  # or it has raised, and that has been told
            self._stop("", f"ack_interval is {interval!r}, and not a count of packets")

    def _try(self, member: str, function: Callable[..., object], *args: object) -> Any:
        try:
            return function(*args)
        except (Exception, SystemExit) as error:
            self._raised(member, error)

    def _call(self, method: str, *args: int, default: object = None) -> Any:
        function = getattr(self._control, method, None)
        return default if function is None else self._try(method, function, *args)

    def _raised(self, method: str, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        where = "".join(f"{frame.filename}, line {frame.lineno}: " for frame in own[-1:])
        self._stop(where, f"{method} raised {type(error).__name__}: {error}")

    def _stop(self, where: str, what: str) -> None:
        self._control = None
        self._fail(InputError(f"{where}{self._kind.__name__}.{what}"))

    def on_send(self, now: int, size: int) -> float | None:
        rate = self._call("on_send", now, size)
        if rate is None:
            return None
        is_number = isinstance(rate, Real)
        if is_number and rate >= _LEAST_RATE:
            return float(min(rate, _MOST_RATE))
        code = getattr(inspect.unwrap(self._control.on_send), "__code__", None)
        where = f"{code.co_filename}, line {code.co_firstlineno}: " if code else ""
        what = f"on_send returned {rate!r}, and not None or at least {_LEAST_RATE:,} bits a second"
        self._stop(where, what)
        return None

    def on_ack(self, now: int, rtt: int) -> None:
        self._call("on_ack", now, rtt)

    def on_loss(self, now: int) -> None:
        self._call("on_loss", now)

    def on_mark(self, now: int) -> bool:
        return bool(self._try("on_mark", bool, self._call("on_mark", now, default=True)))

    def on_cnp(self, now: int) -> None:
        self._call("on_cnp", now)
