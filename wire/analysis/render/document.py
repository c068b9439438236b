"""What all pages share: one HTML file that holds its data, its style, its script and plotly."""

import base64
import hashlib
import html
import json
from functools import cache
from importlib.resources import files
from string import Template

from zlib_ng import zlib_ng

from wire.analysis import formatting as fmt

_COMMON_SCRIPTS = ("dom.js", "table.js", "view.js", "figure.js")


def packed(octets: bytes | bytearray) -> str:
    """As base64, nothing from a capture can close an element or open a comment."""
    return base64.b64encode(zlib_ng.compress(octets)).decode()


def assets(package: str, folder: str, *names: str) -> str:
    return "".join((files(package) / folder / name).read_text(encoding="utf-8") for name in names)


def document(title: str, body: str, style: str, script: str, data: object, charts: bool) -> str:
    """The script gets `data` from `openPage` in dom.js. Only a page with `charts` holds plotly."""

    def common(*names: str) -> str:
        return assets(__package__, "assets/common", *names)

    script = common(*_COMMON_SCRIPTS) + script
    plotly, plotly_digest = _plotly() if charts else ("", "")
    return Template(common("document.html")).substitute(
        title=html.escape(fmt.plain(title)),
        style=common("base.css") + style,
        body=body,
        script=script,
        digests=f"{_digest(script.encode())} {plotly_digest}",
        plotly=plotly,
        data=packed(json.dumps(data, separators=(",", ":")).encode()),
    )


def _digest(script: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"


@cache
def _plotly() -> tuple[str, str]:
    script = (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    return packed(script.encode()), _digest(script.encode())
