import os
import platform
import shlex
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodes.base.errors import InputError
from nodes.kernel import sysfs
from nodes.kernel.command import literally, parse_command
from nodes.kernel.linux import launch
from nodes.kernel.linux.syscalls import ARCHITECTURES
from tests.support.commands import commands, stock
from tests.support.runs import run

WORDS = st.lists(st.text("ab{}$ '\"-|&\\=", min_size=1), max_size=4)


def argv(given):
    return list(parse_command(given, {}, None, None).filled_in({"server": "127.1.1.1"}).argv)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("a -x 'b c' {server}:1", ["a", "-x", "b c", "127.1.1.1:1"]),
        ("a \\\r\n  b\r\n", ["a", "b"]),
        ("sh -c 'a | b ${server} {{server}}'", ["sh", "-c", "a | b ${server} {server}"]),
        ('a --where=\'b | c\' \\; "d\\" > e"', ["a", "--where=b | c", ";", 'd" > e']),
        (["a", 3, "x > y"], ["a", "3", "x > y"]),
    ],
)
def test_words(given, words):
    assert argv(given) == words


@settings(derandomize=True, max_examples=200, deadline=None)
@given(WORDS)
def test_any_words_can_be_passed_as_they_are(words):
    escaped = ["x", *map(literally, words)]
    assert argv(escaped) == ["x", *words]
    assert argv("x " + " ".join(shlex.quote(f" {word}") for word in escaped[1:]))[1:] == [
        f" {word}" for word in words
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"command": "true {nod}"}, "did you mean 'node'"),
        ({"command": "true | cat"}, "| needs a shell"),
        ({"command": "true 2>&1"}, "2>&1 needs a shell"),
        ({"command": "true; false"}, "true; needs a shell"),
        ({"command": "true x>log"}, "x>log needs a shell"),
        ({"command": "~no-such-user/tool"}, "there is no file"),
        ({"command": "A=1 true"}, "put it under env"),
        ({"command": "true 'x"}, "no closing quotation"),
        ({"command": ""}, "empty"),
        ({"command": "no-such-program"}, "no command 'no-such-program' on the PATH"),
        ({"command": "./absent"}, "there is no file"),
        ({"command": "plain"}, "write ./plain"),
        ({"command": "./plain"}, "not executable"),
        ({"command": "true", "cwd": "absent"}, "no directory"),
        ({"command": "true", "ready": "("}, "not a regular expression"),
        ({"command": "true", "program": "rping"}, "either 'program'"),
        ({"command": "true", "args": {"a": 1}}, "part of the command"),
        ({"program": "peer", "ready": "x"}, "go with a command"),
        ({}, "either 'program'"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, table, message):
    (tmp_path / "plain").write_text("")
    with pytest.raises(InputError, match=r"^nodes\.node") as caught:
        run(commands(node=table), base=tmp_path)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "hint"), [("true\n", "#!/bin/sh"), ("#!/bin/sh\r\ntrue\r\n", "Windows newline")]
)
def test_a_script_that_cannot_start_is_bad_input(tmp_path, text, hint):
    (tmp_path / "script").write_bytes(text.encode())
    (tmp_path / "script").chmod(0o755)
    assert hint in run(commands(node="./script"), base=tmp_path).result.bad_input


def test_an_unfit_machine_is_named(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(InputError, match="x86-64 or arm64"):
        launch.require_support.__wrapped__()


def test_missing_providers_are_named(monkeypatch):
    line = stock("ibv_devices")
    monkeypatch.setattr(sysfs, "_DRIVER", "etc/libibverbs.d/absent.driver")
    assert "install ibverbs-providers" in run(commands(node=line)).result.bad_input
    assert run(commands(node="true")).result.ok


def test_providers_are_looked_for_beside_the_library_that_the_program_loads(monkeypatch, tmp_path):
    line = stock("ibv_devices")
    monkeypatch.setattr(sysfs, "_DRIVER", "etc/libibverbs.d/own.driver")
    (tmp_path / "etc/libibverbs.d").mkdir(parents=True)
    (tmp_path / "etc/libibverbs.d/own.driver").touch()
    (tmp_path / "lib").mkdir()
    shutil.copy(
        sysfs._find_libibverbs(shutil.which(line), os.environ), tmp_path / "lib/libibverbs.so.1"
    )
    for env in ({"LD_LIBRARY_PATH": str(tmp_path / "lib")}, {"RDMAV_DRIVERS": "rxe"}):
        assert run(commands(node={"command": line, "env": env})).result.ok


def test_the_call_numbers_are_those_of_the_headers():
    """arm64 uses the generic table, which every machine's headers hold."""
    import subprocess

    from tests.support.tools import need

    for name, header in (("x86_64", "asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")):
        if name == "x86_64" and platform.machine() != name:
            continue
        numbers = ARCHITECTURES[name].numbers
        wanted = ("NEW_STAT", "RENAMEAT", "SYS_CLONE3")  # as arm64's own header asks
        source = "".join(f"#define __ARCH_WANT_{one}\n" for one in wanted)
        source += f"#include <{header}>\n"
        source += " ".join(f"__NR_{call}" for call in numbers)
        expanded = subprocess.run(
            [need("gcc"), "-E", "-P", "-"], input=source, capture_output=True, text=True, check=True
        )
        found = dict(zip(numbers, expanded.stdout.split()[-len(numbers) :], strict=True))
        if found["fchmodat2"].startswith("__NR"):  # it came with Linux 6.6
            found["fchmodat2"] = "452"
        assert found == {call: str(number) for call, number in numbers.items()}
