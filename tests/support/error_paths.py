"""Where the output of tests/programs/error_paths.c may differ from Linux's.

In each case rxe departs from InfiniBand's rules, and the nodes follow the rules, as adapters do.
docs/fabrics.md lists them.
"""

DEPARTURES = {
    # Linux refuses an empty region only at the start of a page, as here.
    "reg_mr of no bytes: EINVAL": "reg_mr of no bytes: ok",
    # rxe flushes a request whose fault it finds before sending.
    "a bad lkey: 1 is status 5;": "a bad lkey: 1 is status 4;",
    "a READ on UC: 1 is status 5;": "a READ on UC: 1 is status 2;",
    # It takes every QP to ERR, where UC and UD go to SQE.
    "states after a READ on UC: 6 and 3": "states after a READ on UC: 5 and 3",
    # Its responder raises no event when it refuses a request.
    "events after a bad rkey:": "events after a bad rkey: local access violation work queue error;",
    "events after a READ past the end:": (
        "events after a READ past the end: local access violation work queue error;"
    ),
    # It takes a SEND that is too long for a fault of the receive.
    "a SEND too long: 1 is status 11; 2 is status 2; 3 is status 5;": (
        "a SEND too long: 1 is status 9; 2 is status 1; 3 is status 5;"
    ),
}


def differences(ours, linux):
    """Our lines, by the lines of Linux that they differ from."""
    pairs = zip(linux.splitlines(), ours.splitlines(), strict=True)
    return {theirs: line for theirs, line in pairs if line != theirs}
