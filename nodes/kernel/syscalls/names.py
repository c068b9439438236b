"""The names by which a rule can speak of a call."""

from functools import cache

from nodes.kernel.linux.syscalls import ARCHITECTURES
from nodes.kernel.ucma.commands import COMMANDS as CM_COMMANDS
from nodes.kernel.uverbs.file import COMMANDS
from nodes.kernel.uverbs.shims import VERBS

_OTHERS = "post_send", "get_cq_event", "get_async_event", "get_cm_event", "print"
_CLONES = {"clone3", "fork", "vfork"}  # which a rule knows as clone


@cache
def call_names() -> list[str]:
    verbs = [verb.name for verb in COMMANDS.values()] + [verb.name for verb in VERBS]
    verbs += [verb.name for verb in CM_COMMANDS.values()]
    return sorted({*verbs, *_OTHERS, *ARCHITECTURES["x86_64"].numbers} - _CLONES)
