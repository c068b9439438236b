import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wire.iwarp.fpdu import Deframer, Framer, fpdu_size, mulpdu
from wire.iwarp.terminate import Cause
from wire.layers.iwarp import DDPUntagged


def test_the_first_fpdu_of_a_marked_stream_is_rfc_5044s_figure_5():
    fpdu = Framer(crc=True, markers=True).frame(bytes(DDPUntagged(msn=1)), bytes(24))
    assert fpdu[:8].hex() == "00000000002a4143"
    assert (len(fpdu), fpdu[-4:].hex()) == (52, "52239983")


def test_a_marker_inside_an_fpdu_is_rfc_5044s_figure_6():
    framer = Framer(crc=True, markers=True)
    assert len(framer.frame(bytes(482))) == 0x1EC
    fpdu = framer.frame(bytes(DDPUntagged(msn=2)), bytes(24))
    assert (fpdu[0x14:0x18].hex(), fpdu[-4:].hex()) == ("00000014", "84925898")


def test_a_marker_between_fpdus_holds_zero_and_later_ones_point_at_the_length_field():
    framer = Framer(crc=False, markers=True)
    assert len(framer.frame(b"\xff" * 502)) == 512
    fpdu = framer.frame(b"\xff" * 1100)
    assert [fpdu[at : at + 4].hex() for at in (0, 512, 1024)] == [
        "00000000",
        "000001fc",
        "000003fc",
    ]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.integers(0, 1600), min_size=1, max_size=8),
    st.integers(1, 2000),
    st.booleans(),
    st.booleans(),
    st.randoms(use_true_random=True),
)
def test_ulpdus_come_back_wherever_the_stream_is_cut(sizes, cut, crc, markers, rng):
    ulpdus = [rng.randbytes(size) for size in sizes]
    framer, deframer = Framer(crc=crc, markers=markers), Deframer(crc=crc, markers=markers)
    stream = b"".join(framer.frame(ulpdu) for ulpdu in ulpdus)
    pieces = [stream[at : at + cut] for at in range(0, len(stream), cut)]
    assert [bytes(ulpdu) for piece in pieces for ulpdu in deframer.feed(piece)] == ulpdus
    assert (deframer.position, deframer.held) == (len(stream), 0)


@pytest.mark.parametrize("mss", [536, 1448, 1460, 1461, 8960])
@pytest.mark.parametrize("markers", [False, True])
def test_the_largest_ulpdu_fits_a_segment_at_every_position(mss, markers):
    sizes = [fpdu_size(mulpdu(mss, markers), at, markers) for at in range(0, 512, 4)]
    assert mss - 8 < max(sizes) <= mss


def test_the_crc_covers_every_byte_after_the_length():
    fpdu = Framer(crc=True, markers=True).frame(bytes(601))
    for at in {*range(len(fpdu))} - {4, 5}:
        damaged = bytearray(fpdu)
        damaged[at] ^= 0x10
        (error,) = Deframer(crc=True, markers=True).feed(damaged)
        assert error.cause is Cause.MPA_BAD_CRC


def test_a_marker_that_points_elsewhere_is_a_mismatch():
    fpdu = bytearray(Framer(crc=False, markers=True).frame(bytes(600)))
    fpdu[515] ^= 0x08
    (error,) = Deframer(crc=False, markers=True).feed(fpdu)
    assert error.cause is Cause.MPA_MARKER_MISMATCH
    assert str(error) == "the marker at byte 512 holds 500, not 508"
