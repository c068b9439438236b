"""rdmalab scenarios"""

from typing import Annotated

from typer import Argument


def scenarios(
    name: Annotated[str | None, Argument(help="Print this one, to start your own from.")] = None,
) -> None:
    """List the bundled scenarios, or print one."""
    from nodes.base.config import choose
    from nodes.lab.scenario.files import bundled_scenarios, read_document

    bundled = bundled_scenarios()
    if name is not None:
        print(choose("scenario", name, bundled).read_text(encoding="utf-8"), end="")
        return
    width = max(map(len, bundled))
    for title, path in bundled.items():
        document = read_document(path)
        notes = [document.get("fabric", "roce")]
        if document.get("virtual"):
            notes.append("virtual time")
        print(f"{title:{width}}  {document.get('description', '')} ({', '.join(notes)})")
