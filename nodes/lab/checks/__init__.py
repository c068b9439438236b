"""Checks of what programs and engines do with the verbs, as observers that any run can have."""

from nodes.lab.checks.completions import Checks
from nodes.lab.checks.misuse import Misuse

__all__ = ["Checks", "Misuse"]
