from pathlib import Path
from typing import Annotated

import pytest
from msgspec import Meta

from nodes.base.config import convert, merge
from nodes.base.errors import InputError, printable
from nodes.base.units import Size

Narrowed = Annotated[Annotated[int, Meta(ge=0, le=9)], Meta(ge=1)]


@pytest.mark.parametrize(
    ("given", "kind", "value"),
    [
        ("0x10", int, 16),
        ("010", int, 10),
        ("Yes", bool, True),
        ("64,4k", list[Size], [64, 4096]),
        ("[64, 4k]", list[Size], [64, 4096]),
        (64, list[Size], [64]),
        (None, int | None, None),
        ("a/b", Path, Path("a/b")),
        (7, str, "7"),
        (1, Narrowed, 1),
    ],
)
def test_values_are_taken_as_people_type_them(given, kind, value):
    assert convert(given, kind) == value


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        (0, Narrowed, r"key: Expected `int` >= 1 \(given 0\)"),
        (10, Narrowed, "<= 9"),
        (1.5, int, "Expected `int`"),
        ([1, "x"], list[int], r"key\[2\]: 'x' is not a whole number"),
    ],
)
def test_a_complaint_names_the_key(given, kind, message):
    with pytest.raises(InputError, match=message):
        convert(given, kind, "key")


def test_merge_goes_table_by_table_whatever_the_spelling():
    base = {"cm": {"max_retries": 1, "mra": True}}
    assert merge(base, {"CM": {"max-retries": 2}}) == {"cm": {"max_retries": 2, "mra": True}}
    assert base["cm"]["max_retries"] == 1


def test_text_cannot_drive_a_terminal():
    assert printable("a\x1b[2J\rb\n\u00e9") == "a\\x1b[2J\\rb\n\u00e9"
