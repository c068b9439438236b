"""A send buffer belongs to the adapter from its post to its completion."""

import linecache

import pytest
import trio

from nodes.api import Access, Opcode, SendFlags, SendWR
from nodes.lab import open_lab, run_virtually
from nodes.lab.checks import Checks
from tests.support.pairs import pair

LOST = "drop rc.send,rc.write from=client nth=1"
UNACKNOWLEDGED = "drop rc.ack from=server nth=1"


def violations(opcode, rule, flags=SendFlags.SIGNALED, by_the_peer=False):
    """Changes the buffer's last byte 1 ms after the post."""
    audit = Checks()

    async def main():
        async with open_lab() as lab:
            lab.observe(audit.attach)
            passive, active = await pair(lab, lambda connection: connection.post_receives())
            target = passive.register(4, Access.ALL)
            source = active.register(bytearray(b"0000"), Access.ALL)
            if rule:
                lab.fault(rule)
            active.qp.post_send(SendWR(7, opcode, [source.sge()], flags, target.addr, target.rkey))
            await trio.sleep(0.001)
            if by_the_peer:
                await passive.write(b"1", source.addr + 3, source.rkey)
            else:
                source.view[3:] = b"1"
            await trio.sleep(5)

    run_virtually(main, 1)
    return audit.close()


@pytest.mark.parametrize("flags", [SendFlags.SIGNALED, 0])
@pytest.mark.parametrize("rule", [LOST, UNACKNOWLEDGED])
@pytest.mark.parametrize("opcode", [Opcode.SEND, Opcode.RDMA_WRITE])
def test_a_change_before_the_completion_is_caught_and_names_the_request(opcode, rule, flags):
    (misuse,) = violations(opcode, rule, flags)
    request = f"{opcode.name} with wr_id 7"
    text = str(misuse)
    assert text.startswith(f"data: client, QP 0x11: the buffer of the {request} (4 bytes at 0x")
    assert (misuse.rule, misuse.node) == ("buffer-in-use", "client")
    assert misuse.thread
    file, line, _ = misuse.location
    assert "active.qp.post_send(" in linecache.getline(file, line)
    assert text.endswith(f"it was posted at test_buffers.py:{line} in main")


def test_a_change_after_the_completion_is_allowed():
    assert violations(Opcode.SEND, None) == []


def test_inline_data_may_change_at_once():
    assert violations(Opcode.SEND, LOST, SendFlags.INLINE) == []


def test_what_the_adapter_writes_into_the_buffer_is_not_the_programs_change():
    assert violations(Opcode.SEND, UNACKNOWLEDGED, by_the_peer=True) == []
