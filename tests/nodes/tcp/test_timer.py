"""A peer whose process is kept waiting has lost nothing."""

import pytest

from nodes.lab import load_scenario, run_scenario

PROGRAM = """
import time
from nodes import api

async def server(node):
    with api.listen(node, 7000) as listener:
        async with await listener.accept() as connection:
            await connection.recv()
            time.sleep(0.5)
            await connection.send(b"done")
            await connection.wait_disconnected()

async def client(node):
    async with await api.connect(node, "server", 7000) as connection:
        await connection.send(b"work")
        await connection.recv()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("faults", "timeouts"), [([], 0), (["drop rdmap.send nth=1"], 1)])
def test_only_a_loss_causes_a_timeout(tmp_path, faults, timeouts):
    (tmp_path / "busy.py").write_text(PROGRAM)
    (tmp_path / "busy.toml").write_text(
        f"""fabric = "iwarp"
        faults = {[f"{fault} from=client" for fault in faults]}
        nodes.server.program = "busy.py:server"
        nodes.client.program = "busy.py:client"
        """
    )
    result, trace = run_scenario(load_scenario(tmp_path / "busy.toml"), tmp_path / "out")
    assert result.ok, result.problems
    assert len(trace.events("tcp-retransmit", "client")) == timeouts
