"""Finds programs and hooks by name, and checks a program's arguments."""

import importlib.util
import inspect
import os
import pkgutil
import sys
import traceback
import typing
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import nodes.programs
from nodes.base.config import Parameter, choose, convert_arguments, spelt, within
from nodes.base.errors import InputError, missing_file, unknown
from nodes.link.faults.hook import Hook
from nodes.programs._hooks import HOOKS


@dataclass(frozen=True)
class Program:
    name: str
    main: Callable[..., Awaitable[Any]]
    module: ModuleType | None = None

    @cached_property
    def _signature(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.main).parameters.values())

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """What follows `node` in the signature."""
        try:
            hints = typing.get_type_hints(self.main, include_extras=True)
        except NameError:  # an annotation that only a type checker can see
            hints = {}
        return {
            parameter.name: Parameter(hints.get(parameter.name, Any), parameter.default)
            for parameter in self._signature[1:]
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        }

    @property
    def bundled(self) -> bool:
        return self.module is None or self.module.__name__.startswith(f"{nodes.programs.__name__}.")

    @property
    def events(self) -> tuple[str, ...] | None:
        """None for a user's program that does not say, and so may record anything."""
        return getattr(self.module, "EVENTS", () if self.bundled else None)

    @property
    def takes_any(self) -> bool:
        return any(parameter.kind == parameter.VAR_KEYWORD for parameter in self._signature)

    def arguments(self, given: Mapping[str, Any], key: str) -> dict[str, Any]:
        arguments = convert_arguments(given, self.parameters, key, others=self.takes_any)
        if self.bundled:
            check = getattr(self.module, "check", lambda **arguments: None)
            within(key, check, **arguments)
        return arguments


@contextmanager
def staying_in_place() -> Iterator[None]:
    """Undoes a program's os.chdir, after which the user's relative paths would lead elsewhere."""
    here = None
    with suppress(OSError):  # the directory may have been deleted
        here = os.getcwd()
    try:
        yield
    finally:
        with suppress(OSError):
            if here:
                os.chdir(here)


def bundled_programs() -> list[str]:
    names = (module.name for module in pkgutil.iter_modules(nodes.programs.__path__))
    return sorted(name.replace("_", "-") for name in names if not name.startswith("_"))


def load_program(name: str, base: Path) -> Program:
    """A bundled program, or `file.py:function` with the file relative to `base`."""
    if ".py" not in name:
        name = spelt("program", name, bundled_programs())
        module = import_module(f"{nodes.programs.__name__}.{name.replace('-', '_')}")
        return Program(name, module.main, module)
    module, function = load_function(name, base, "main")
    if not inspect.iscoroutinefunction(function) or not inspect.signature(function).parameters:
        raise InputError(f"{name} must be declared as `async def {function.__name__}(node, ...)`")
    return Program(name, function, module)


def load_hook(name: str, base: Path) -> Hook:
    """A bundled hook, or `file.py:function` with the file relative to `base`."""
    if ".py" not in name:
        return choose("hook", name, HOOKS)
    _, function = load_function(name, base, "hook")
    try:
        inspect.signature(function).bind(None, None)
        usable = not inspect.iscoroutinefunction(function)
    except TypeError:
        usable = False
    if not usable:
        raise InputError(f"{name} must be declared as `def {function.__name__}(packet, crossing)`")
    return function


def load_function(
    name: str, base: Path, default: str, what: str = "function"
) -> tuple[ModuleType, Callable[..., Any]]:
    file, _, wanted = name.rpartition(":") if ".py:" in name else (name, "", default)
    module = _load_file((base / Path(file).expanduser()).resolve())
    function = getattr(module, wanted, None)
    if not callable(function):
        is_one = inspect.isclass if what == "class" else inspect.isfunction
        defined = (key for key, value in vars(module).items() if is_one(value))
        raise unknown(f"{what} of {file}", wanted, defined)
    return module, function


def _load_file(path: Path) -> ModuleType:
    """Runs the file afresh, so that no two nodes share its globals, in either clock."""
    if not path.is_file():
        raise missing_file(path)
    spec = importlib.util.spec_from_file_location(f"rdmalab_program_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file")
    # Last, so that a neighbour called nodes.py or wire.py hides nothing of ours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((f", line {f.lineno}" for f in frames if f.filename == str(path)), "")
        raise InputError(f"cannot load {path}{line}: {type(error).__name__}: {error}") from None
    return module
