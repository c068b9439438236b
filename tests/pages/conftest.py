"""Each test of this folder runs in both browsers, and each browser starts once."""

import pytest

from tests.support.browser import BROWSERS, browser


@pytest.fixture(
    scope="package",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in BROWSERS],
)
def started(request):
    with browser(request.param) as page:
        yield page


@pytest.fixture
def page(started):
    yield started
    started.check()
