"""Pythons, kernels and programs that are not the usual ones."""

import errno
import platform
import re
import subprocess

import pytest

from nodes.kernel import descriptors
from nodes.kernel.linux import seccomp
from nodes.kernel.linux.syscalls import syscall
from tests.support.commands import as_user, commands, compiled, need_compiler, stock, succeeding
from tests.support.runs import run
from tests.support.tools import ROOT

# What Python has only if the headers that it was built with had it, from Linux 3.17 on.
OPTIONAL = re.compile(
    r"\b(os\.(memfd_create|MFD_|pidfd_open|P_PIDFD|PIDFD_|getrandom|copy_file_range|RWF_)"
    r"|signal\.pidfd_send_signal|fcntl\.F_(\w+_SEALS|SEAL_|OFD_))"
)


def test_no_source_uses_a_name_that_the_pythons_of_conda_forge_and_uv_lack():
    sources = [file for top in ("wire", "nodes") for file in (ROOT / top).rglob("*.py")]
    assert sources
    assert [file for file in sources if OPTIONAL.search(file.read_text())] == []


def failing(monkeypatch, module, name, number):
    def mock(called, *arguments):
        if called == name:
            raise OSError(number, name)
        return syscall(called, *arguments)

    monkeypatch.setattr(module, "syscall", mock)


@pytest.mark.parametrize("clock", ["virtual", "udp"])
@pytest.mark.pure
def test_a_kernel_that_could_run_a_verb_twice_is_refused(monkeypatch, tmp_path, clock):
    install = seccomp.install

    def before_5_19(name, *arguments):
        if name == "seccomp" and arguments[1] & 32:
            raise OSError(errno.EINVAL, "unknown flag")
        return syscall(name, *arguments)

    monkeypatch.setattr(seccomp, "install", lambda call, header: install(before_5_19, header))
    monkeypatch.setattr(platform, "release", lambda: "5.15.0")
    result = run(commands(node="touch started"), clock, base=tmp_path).result
    assert "Linux 5.19 or newer, and this is 5.15.0" in result.bad_input
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize("clock", ["virtual", "udp"])
@pytest.mark.parametrize(
    ("name", "number", "limit"),
    [
        ("inotify_init1", errno.EMFILE, "fs.inotify.max_user_instances"),
        ("inotify_add_watch", errno.ENOSPC, "fs.inotify.max_user_watches"),
    ],
)
@pytest.mark.pure
def test_a_limit_of_inotify_is_named(monkeypatch, name, number, limit, clock):
    failing(monkeypatch, descriptors, name, number)
    assert limit in run(commands(node=stock("ibv_devinfo")), clock).result.bad_input


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the program is x86 code")
@pytest.mark.parametrize("clock", ["virtual", "udp"])
def test_a_32_bit_program_is_named_even_behind_a_shell(tmp_path, clock):
    source = 'void _start(void) { asm("int $0x80" : : "a"(1), "b"(0)); }'
    build = [need_compiler(), "-m32", "-nostdlib", "-static", "-xc", "-", "-o", tmp_path / "old"]
    subprocess.run(build, input=source, text=True, check=True)
    done = succeeding(commands(node=["sh", "-c", "./old && ./old"]), clock, base=tmp_path)
    (note,) = done.trace.events("note")
    assert note["why"].startswith("old is a 32-bit program")


@pytest.mark.slow
def test_a_program_that_is_not_dumpable_is_named(tmp_path):
    done = as_user("exec", "--", compiled("files"), "undumpable", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.count("files is not dumpable") == 1


@pytest.mark.slow
def test_in_virtual_time_a_program_stays_dumpable(tmp_path):
    done = as_user("exec", "--virtual", "--", compiled("files"), "undumpable", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
