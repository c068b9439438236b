import pytest

from wire.iwarp.startup import Enhanced, StartupFrame, parse_startup
from wire.iwarp.terminate import Cause, StreamError

SIW_REJECT = bytes.fromhex("4d504120494420526570204672616d65300200080000000062757379")


def test_siws_reject_parses_and_is_built_again_byte_for_byte():
    frame = StartupFrame(True, 2, reject=True, enhanced=Enhanced(0, 0), private_data=b"busy")
    assert parse_startup(SIW_REJECT + b"more") == (frame, 28)
    assert bytes(frame) == SIW_REJECT


@pytest.mark.parametrize(
    ("rtr", "words"), [("send", "c0030005"), ("write", "80038005"), ("read", "80034005")]
)
def test_the_rtr_flags_lie_where_rfc_6581_puts_them(rtr, words):
    assert bytes(StartupFrame(False, 2, enhanced=Enhanced(3, 5, True, (rtr,))))[20:].hex() == words


def test_a_frame_is_incomplete_until_its_last_byte():
    assert {parse_startup(SIW_REJECT[:size]) for size in range(28)} == {None}


@pytest.mark.parametrize(
    ("stream", "why"),
    [
        (b"GET", "no MPA key"),
        (b"MPA ID Req Frame\x00\x01\x02\x01", "513 private bytes"),
        (b"MPA ID Req Frame\x10\x02\x00\x02ab", "no room for IRD and ORD"),
    ],
)
def test_what_cannot_become_a_frame_is_refused_at_once(stream, why):
    with pytest.raises(StreamError, match=why) as caught:
        parse_startup(stream)
    assert caught.value.cause is Cause.MPA_INVALID_STARTUP_FRAME
