"""Runs a user's class as a congestion control, and says where it went wrong."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from nodes.base.errors import InputError, unknown
from nodes.link.congestion import USUAL_ACK_INTERVAL, CongestionControl

_METHODS = {
    "on_send": ("now", "size"),
    "on_ack": ("now", "rtt"),
    "on_loss": ("now",),
    "on_mark": ("now",),
    "on_cnp": ("now",),
}
_LEAST_RATE = 1000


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
        try:
            self._control = kind(line_rate, **args)
        except (Exception, SystemExit) as error:
            self._raised("__init__", error)
        self.ack_interval = getattr(self._control, "ack_interval", USUAL_ACK_INTERVAL)
        if not (isinstance(self.ack_interval, int) and self.ack_interval > 0):
            self._stop("", f"ack_interval is {self.ack_interval!r}, and not a count of packets")
            self.ack_interval = USUAL_ACK_INTERVAL

    def _call(self, method: str, *args: int, default: object = None) -> Any:
        if (function := getattr(self._control, method, None)) is None:
            return default
        try:
            return function(*args)
        except (Exception, SystemExit) as error:
            self._raised(method, error)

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
        if isinstance(rate, Real) and float(rate) >= _LEAST_RATE:
            return float(rate)
        code = self._control.on_send.__code__
        what = f"on_send returned {rate!r}, and not None or at least {_LEAST_RATE:,} bits a second"
        self._stop(f"{code.co_filename}, line {code.co_firstlineno}: ", what)
        return None

    def on_ack(self, now: int, rtt: int) -> None:
        self._call("on_ack", now, rtt)

    def on_loss(self, now: int) -> None:
        self._call("on_loss", now)

    def on_mark(self, now: int) -> bool:
        return bool(self._call("on_mark", now, default=True))

    def on_cnp(self, now: int) -> None:
        self._call("on_cnp", now)
