import os
import subprocess
import sys

import pytest

from wire.build import COMPILED, IS_COMPILED

pytest_plugins = ["pytester"]


def pytest_report_header():
    return f"rdmalab's build: {'compiled' if IS_COMPILED else 'pure Python'}"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """In the compiled build, a test that is marked `pure` runs in a process of the pure build."""
    if not (IS_COMPILED and pyfuncitem.get_closest_marker("pure")):
        return None
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", f"{pyfuncitem.path}::{pyfuncitem.name}"],
        env=os.environ | {"RDMALAB_PURE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return True


@pytest.fixture
def monkeypatch(monkeypatch, request):
    """Compiled code calls past a patch, so a test that relied on one might check nothing."""
    patch = monkeypatch.setattr

    def checked(target, *rest, **options):
        home = getattr(target, "__module__", None) or getattr(target, "__name__", None)
        home = target.rpartition(".")[0] if isinstance(target, str) else home
        assert home not in COMPILED or request.node.get_closest_marker("pure"), "mark it `pure`"
        patch(target, *rest, **options)

    monkeypatch.setattr = checked
    return monkeypatch
