"""The processes that runs are spread over."""

import os
import time
from concurrent.futures import BrokenExecutor

import pytest

from nodes.lab.explore import local_workers


def die_once_it_exists(path):
    while not path.exists():
        time.sleep(0.005)
    os._exit(1)


def test_a_worker_may_die_while_runs_are_being_cancelled(tmp_path):
    """As when a signal goes to the whole process group."""
    with local_workers(1) as executor:
        futures = [executor.submit(die_once_it_exists, tmp_path / "go") for _ in range(8)]
        assert futures[6].cancel()
        (tmp_path / "go").touch()
        with pytest.raises(BrokenExecutor):
            futures[7].result(timeout=10)
