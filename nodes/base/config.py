"""Converts what users typed into typed values, naming the key when it is wrong.

msgspec checks types and bounds. This adds units (a function in `Annotated` parses the value),
indifference to letter case and to - against _, and suggestions.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import cache, lru_cache
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    ParamSpec,
    TypeVar,
    Union,
    get_args,
    get_origin,
)
from unicodedata import normalize

import msgspec

from nodes.base.errors import InputError, unknown

T = TypeVar("T")
P = ParamSpec("P")

REQUIRED = inspect.Parameter.empty


class Parameter(NamedTuple):
    type: Any
    default: Any


def fold(name: object) -> str:
    return _folded(str(name))


@lru_cache(maxsize=1024)
def _folded(name: str) -> str:
    return normalize("NFKC", name).strip().lower().replace("-", "_")


def join(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def at(key: str, error: Exception | str) -> InputError:
    return InputError(f"{key}: {error}" if key else str(error))


def choose(what: str, given: object, choices: Mapping[str, T]) -> T:
    for name, choice in choices.items():
        if fold(name) == fold(given):
            return choice
    raise unknown(what, given, choices)


def spelt(what: str, given: object, names: Iterable[str], key: str = "") -> str:
    """The one of `names` that was meant."""
    return within(key, choose, what, given, {name: name for name in names})


def convert(value: Any, kind: Any, key: str = "") -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is Annotated and get_origin(arguments[0]) in (Union, UnionType, list, dict):
        return convert(value, arguments[0], key)
    if origin in (Union, UnionType):
        return _convert_union(value, arguments, key)
    if origin is list:
        if isinstance(value, str) and arguments[0] is not str:
            value = value.strip("[] ").split(",")
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) == 1 and not isinstance(items[0], Mapping):
            return [convert(items[0], arguments[0], key)]
        return [convert(item, arguments[0], f"{key}[{i}]") for i, item in enumerate(items, 1)]
    if origin is dict:
        table = _table(value, key)
        return {name: convert(item, arguments[1], join(key, name)) for name, item in table.items()}
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        if isinstance(value, kind):
            return value
        fields = convert_arguments(value, struct_fields(kind), key)
        try:
            return kind(**fields)
        except InputError as error:
            raise at(key, error) from None
    try:
        return _convert_scalar(value, kind)
    except (InputError, msgspec.ValidationError) as error:
        suffix = "" if isinstance(error, InputError) else f" (given {value!r})"
        raise at(key, f"{error}{suffix}") from None


def _convert_union(value: Any, members: tuple[Any, ...], key: str) -> Any:
    if value is None and NoneType in members:
        return None
    errors = []
    for member in members:
        if member is not NoneType:
            try:
                return convert(value, member, key)
            except InputError as error:
                errors.append(error)
    raise errors[-1]


def _convert_scalar(value: Any, kind: Any) -> Any:
    base, *notes = get_args(kind) if get_origin(kind) is Annotated else (kind,)
    for note in notes:
        if inspect.isfunction(note):
            value = note(value)
    if get_origin(base) is Literal:
        return choose("value", value, {str(choice): choice for choice in get_args(base)})
    if isinstance(base, type) and issubclass(base, Enum):
        numbered = [member for member in base if str(member.value) == str(value)]
        return numbered[0] if numbered else choose("value", value, base.__members__)
    if base is int and isinstance(value, str):
        try:
            value = int(value, 16 if value.lower().startswith("0x") else 10)
        except ValueError:
            raise InputError(f"{value!r} is not a whole number") from None
    if base is bool and isinstance(value, str):
        truths = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
        return choose("value", value, truths)
    if base is str and type(value) in (int, float):
        value = str(value)
    if base is bytes and isinstance(value, str):
        return value.encode()
    if base is Path and isinstance(value, str):
        return Path(value).expanduser()
    value = msgspec.convert(value, base, strict=False)
    for note in reversed(notes):  # one by one, so that a later bound may narrow an earlier one
        if isinstance(note, msgspec.Meta):
            msgspec.convert(value, Annotated[base, note])
    return value


def _table(value: Any, key: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise at(key, f"expected a table of keys and values, not {value!r}")
    return value


def convert_arguments(
    value: Any, parameters: Mapping[str, Parameter], key: str = "", *, others: bool = False
) -> dict[str, Any]:
    """Converts a table by a signature. With `others`, keys that it lacks pass as they are."""
    names = {fold(name).rstrip("_"): name for name in parameters}
    converted: dict[str, Any] = {}
    for given, item in _table(value, key).items():
        name = names.get(fold(given).rstrip("_"))
        if name is None and not others:
            raise at(join(key, given), unknown("key", given, names))
        if name is None:
            converted[given] = item
        elif name in converted:
            raise at(join(key, given), "given twice")
        else:
            converted[name] = convert(item, parameters[name].type, join(key, given))
    for spelling, name in names.items():
        if parameters[name].default is REQUIRED and name not in converted:
            raise at(key, f"{spelling!r} is missing")
    return converted


@cache
def struct_fields(struct: type[msgspec.Struct]) -> dict[str, Parameter]:
    return {
        field.name: Parameter(field.type, REQUIRED if field.required else None)
        for field in msgspec.structs.fields(struct)
    }


def described(kind: Any) -> str:
    """The help text in an `Annotated` type."""
    return next((note for note in getattr(kind, "__metadata__", ()) if isinstance(note, str)), "")


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`over` laid on `base`, table by table."""
    merged = dict(base)
    for given, value in over.items():
        name = next((name for name in merged if fold(name) == fold(given)), given)
        both = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = merge(merged[name], value) if both else value
    return merged


def within(key: str, parse: Callable[P, T], /, *args: P.args, **keywords: P.kwargs) -> T:
    """Calls `parse`, and puts `key` in front of its complaint."""
    try:
        return parse(*args, **keywords)
    except InputError as error:
        raise at(key, error) from None
