"""The pytest plugin: the `rdma_lab` fixture."""

import inspect
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import pytest
import pytest_trio


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "rdma_lab(**options): virtual, seed, fabric, codec, ...")


def _options(item: pytest.Item) -> dict[str, Any]:
    markers = reversed(list(item.iter_markers("rdma_lab")))
    return {name: value for marker in markers for name, value in marker.kwargs.items()}


def _run_virtually(seed: int, main: Callable[[], Any], **ignored: object) -> Any:
    from nodes.lab.virtual import run_virtually

    return run_virtually(main, seed)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        uses_lab = "rdma_lab" in getattr(item, "fixturenames", ())
        if uses_lab and inspect.iscoroutinefunction(getattr(item, "obj", None)):
            options = _options(item)
            run = {"run": partial(_run_virtually, options.get("seed", 1))}
            item.add_marker(pytest.mark.trio(**run if options.get("virtual", True) else {}))


@pytest.fixture
def rdma_fabric(request: pytest.FixtureRequest) -> str:
    """Parametrise or override this to run a test on several fabrics."""
    return str(_options(request.node).get("fabric", "roce"))


@pytest_trio.trio_fixture  # type: ignore[untyped-decorator]
async def rdma_lab(request: pytest.FixtureRequest, rdma_fabric: str) -> AsyncIterator[Any]:
    from nodes.lab.lab import open_lab

    options: dict[str, Any] = _options(request.node) | {"fabric": rdma_fabric}
    async with open_lab(**options) as lab:
        yield lab
