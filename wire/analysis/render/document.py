"""What all pages share: one HTML file that holds its data, its style, its script and plotly."""

import base64
import hashlib
import html
import json
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from string import Template

from zlib_ng import zlib_ng

from wire.analysis import formatting as fmt

_COMMON = files(__package__) / "assets" / "common"
_COMMON_SCRIPTS = ("dom.js", "table.js", "view.js", "figure.js")


def packed(octets: bytes | bytearray) -> str:
    """As base64, nothing from a capture can close an element or open a comment."""
    return base64.b64encode(zlib_ng.compress(octets)).decode()


def _read(folder: Traversable, *names: str) -> str:
    return "".join((folder / name).read_text(encoding="utf-8") for name in names)


def document(title: str, own: Traversable, data: object, *scripts: str, charts: bool) -> str:
    """The folder `own` holds page.html, page.css, page.js and any `scripts` that go before that.

    page.js gets `data` from `openPage` in dom.js. Only a page with `charts` holds plotly.
    """
    script = _read(_COMMON, *_COMMON_SCRIPTS) + _read(own, *scripts, "page.js")
    plotly, plotly_digest = _plotly() if charts else ("", "")
    return Template(_read(_COMMON, "document.html")).substitute(
        title=html.escape(fmt.plain(title)),
        style=_read(_COMMON, "base.css") + _read(own, "page.css"),
        body=_read(own, "page.html"),
        script=script,
        digests=f"{_digest(script.encode())} {plotly_digest}",
        plotly=plotly,
        data=packed(json.dumps(data, separators=(",", ":")).encode()),
    )


def _digest(script: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"


@cache
def _plotly() -> tuple[str, str]:
    script = _read(files("plotly") / "package_data", "plotly.min.js")
    return packed(script.encode()), _digest(script.encode())
