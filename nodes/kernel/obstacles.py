"""Names the processes that cannot have the device, since all that they see is an errno."""

from nodes.base.env import Env
from nodes.kernel.linux import procfs


class Obstacles:
    def __init__(self, env: Env) -> None:
        self._env = env
        self._said: set[str] = set()

    def foreign(self, tid: int) -> None:
        self._say(tid, "is a 32-bit program, so it cannot use the device; build it for 64 bits")

    def forbidden(self, tid: int) -> None:
        self._say(
            tid,
            "is not dumpable, so rdmalab may not read its memory and it cannot use the device; "
            "make its file readable, and leave out prctl(PR_SET_DUMPABLE, 0) and changes of user",
        )

    def no_borrowing(self, tid: int) -> None:
        self._say(
            tid,
            "has sockets that no rule can reach, since pidfd_getfd is forbidden here; "
            "in Docker, add --cap-add SYS_PTRACE",
        )

    def _say(self, tid: int, what: str) -> None:
        if (name := procfs.name(tid)) and (why := f"{name} {what}") not in self._said:
            self._said.add(why)
            self._env.log("kernel", "note", why=why)
