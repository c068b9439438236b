"""Puts the compiled build into a wheel, where there is a C compiler."""

import runpy
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMPILER = runpy.run_path(str(Path(__file__).with_name("compiler.py")))


class CompileHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        project = tomllib.loads(Path(self.root, "pyproject.toml").read_text())["project"]
        return [] if COMPILER["obstacle"]() else project["optional-dependencies"]["compile"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        why = COMPILER["obstacle"]()
        if why or not (build := COMPILER["ensure"]()):
            why = why or COMPILER["LOG"].read_text(errors="replace")[-4000:]
            self.app.display_warning(f"rdmalab will be pure Python: {why}")
            return
        build_data["force_include"][str(build)] = str(build.relative_to(COMPILER["ROOT"]))
        build_data |= {"pure_python": False, "infer_tag": True}
