import pytest
from typer.testing import CliRunner

from nodes.cli.main import app


def help_of(*words):
    return CliRunner().invoke(app, [*words, "--help"], terminal_width=78).output


def test_no_summary_is_cut_off():
    assert "..." not in help_of().partition("Commands:")[2]


@pytest.mark.parametrize("command", ["run", "exec", "node", "explore", "sweep"])
def test_options_come_in_groups(command):
    sections = {part.partition(":")[0]: part for part in help_of(command).split("\n\n")}
    assert "--fault" in sections["Faults and checks"] and "--seed" in sections["Options"]
    assert max(part.count("\n  --") for part in sections.values()) < 10
