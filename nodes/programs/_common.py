"""What the bundled programs share."""

from typing import Annotated

from msgspec import Meta

from nodes.base.errors import InputError

Listen = Annotated[bool, "be the server"]
Connect = Annotated[str | None, "be a client of this node or IP address"]
Port = Annotated[int, Meta(ge=0, le=0xFFFF), "the server's port"]
Count = Annotated[int, Meta(ge=0)]


class DataMismatch(Exception):
    """What arrived is not what was sent."""


def check_role(listen: bool = False, connect: str | None = None, **others: object) -> None:
    if listen == (connect is not None):
        raise InputError("give either listen or connect")
