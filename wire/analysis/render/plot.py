"""What the page plots against time: each flow's PSNs, and a timed network's timeline."""

from collections.abc import Mapping
from typing import Any

from wire.analysis import formatting as fmt
from wire.analysis.ib.rc.flow import Flow
from wire.analysis.iwarp.tcp import Direction
from wire.analysis.report import Endpoint
from wire.analysis.run_folder import RunFolder


def network_data(run: RunFolder | None) -> dict[str, Any] | None:
    """The network's part of result.json as it stands, so that the page has the same figures."""
    if run is None or run.whole_network is None:
        return None
    more = {"hosts": list(run.nodes), "duration_ns": run.duration_ns, "timeline": run.timeline()}
    return run.whole_network | more


def flow_ends(flow: object) -> tuple[Endpoint, Endpoint]:
    if isinstance(flow, Direction):
        return flow.end, flow.peer.end
    assert isinstance(flow, Flow)
    return Endpoint(flow.src, flow.src_qp), Endpoint(flow.dst, flow.dst_qp)


def flow_labels(flow: object, names: Mapping[str, str]) -> dict[str, str]:
    src, dst = (Endpoint(names.get(e.host, e.host), e.qp, e.port) for e in flow_ends(flow))
    return {
        "title": fmt.plain(f"{src} \N{RIGHTWARDS ARROW} {dst}"),
        "unit": f"PSN - {flow.base}" if isinstance(flow, Flow) else "TCP bytes",
    }
