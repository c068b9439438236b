from hypothesis import given, settings
from hypothesis import strategies as st

from wire.iwarp.reassembly import Reassembly, unwrap

DATA = bytes(range(200))


@settings(max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 199), st.integers(1, 60)), max_size=30))
def test_overlapping_segments_in_any_order_give_each_byte_once(segments):
    stream, out = Reassembly(), b""
    for start, size in [*segments, (0, 200)]:
        out += b"".join(stream.add(start, memoryview(DATA[start : start + size])))
        assert sum(len(piece) for _, piece in stream.early) <= 200 - len(out)
    assert (out, stream.early) == (DATA, [])


def test_only_so_many_early_segments_are_held():
    stream = Reassembly(max_pieces=3)
    for offset in range(2, 100, 2):
        assert stream.add(offset, memoryview(b"x")) == []
    assert len(stream.early) == 3
    assert b"".join(stream.add(0, memoryview(b"ab"))) == b"abx"


def test_sequence_numbers_unwrap_in_both_directions():
    assert unwrap(5, 0xFFFFFFF0) == 0x100000005
    assert unwrap(0xFFFFFFF0, 0x100000005) == 0xFFFFFFF0
