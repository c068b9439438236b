import ast
import re
from pathlib import Path

import trio

import nodes

SOURCES = sorted(Path(nodes.__path__[0]).rglob("*.py"))
INTERNALS = Path(nodes.__path__[0], "base", "trio_internals.py")


def private_attributes():
    """Of the objects that trio's public calls hand out."""

    async def main():
        lowlevel = trio.lowlevel
        async with trio.open_nursery() as nursery:
            task, token = lowlevel.current_task(), lowlevel.current_trio_token()
            objects = task, token, nursery, nursery.cancel_scope, lowlevel.current_clock()
            return {name for one in objects for name in dir(one) if re.match("_[^_]", name)}

    return trio.run(main, clock=trio.testing.MockClock())


def trespasses(path, private):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            yield from (name for name in names if re.match(r"\.?trio(\.\w+)*\._", name))
        elif isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            owner = ast.unparse(node.value)
            if owner.startswith("trio") or (
                owner not in ("self", "super()") and node.attr in private
            ):
                yield ast.unparse(node)


def test_one_file_uses_trios_private_parts():
    private = private_attributes()
    found = {path: set(trespasses(path, private)) for path in SOURCES}
    assert {"trio._core._run", "task._runner"} <= found.pop(INTERNALS)
    assert {path: names for path, names in found.items() if names} == {}
