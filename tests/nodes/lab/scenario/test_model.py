"""Reading scenarios: every reasonable spelling, and one clear message for what is wrong."""

import codecs

import pytest

from nodes.base.errors import InputError
from nodes.lab.scenario.model import load_scenario
from nodes.lab.scenario.run import run_scenario

SAMPLE = """\
description = "Caf\u00e9"
fabric = "roce"

[nodes.server]
program = "rping"
args = { listen = true }

[nodes.client]
program = "rping"
start = 0.25
args = { connect = "server", size = 4096 }
settings = { mtu = 2048 }

[[faults]]
action = "drop"
packet = "rc.write"
probability = 0.05

[[expect]]
node = "client"
event = "ESTABLISHED"
"""


@pytest.fixture
def load(tmp_path):
    def load(text=SAMPLE, **options):
        path = tmp_path / "mine.toml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return load_scenario(path, **options)

    return load


def changed(old, new):
    assert old in SAMPLE
    return SAMPLE.replace(old, new)


VARIANTS = {
    "plain": SAMPLE,
    "bom": codecs.BOM_UTF8 + SAMPLE.encode(),
    "utf-16": SAMPLE.encode("utf-16"),
    "cp1252": SAMPLE.encode("cp1252"),
    "crlf": changed("\n", "\r\n"),
    "cr": changed("\n", "\r"),
    "no final newline": SAMPLE.rstrip(),
    "no-break spaces": changed(" = ", "\u00a0= "),
    "curly quotes": changed('"rping"', "\u201crping\u201d"),
    "fabric's case": changed('"roce"', '"RoCE"'),
    "full-width letters": changed("roce", "\uff52\uff4f\uff43\uff45"),
    "fault's case": changed('"drop"\npacket = "rc.write"', '"Drop"\npacket = "RC.WRITE"'),
    "key's case": changed("program", "Program").replace("[[faults", "[[Faults"),
    "per cent": changed("0.05", '"5%"'),
    "size": changed("4096", '"4k"'),
    "time": changed("0.25", '"250ms"'),
    "quoted values": changed("true", '"true"').replace("2048", '"2048"'),
    "loose setting": changed("settings = { mtu = 2048 }", "mtu = 2048"),
    "event as in C": changed("ESTABLISHED", "RDMA_CM_EVENT_ESTABLISHED"),
    "event's case": changed("ESTABLISHED", "established"),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_variants_mean_the_same(load, text):
    scenario = load(text)
    client, (fault,), (expectation,) = (
        scenario.nodes["client"],
        scenario.faults,
        scenario.expectations,
    )
    assert (scenario.options.description, scenario.fabric.name) == ("Caf\u00e9", "roce")
    assert scenario.nodes["server"].args == {"listen": True}
    assert (client.start, client.args["size"], client.settings.mtu) == (250_000_000, [4096], 2048)
    assert (fault.action, fault.packet, fault.probability) == ("drop", "rc.write", 0.05)
    assert expectation.event == "ESTABLISHED"


@pytest.mark.parametrize(
    ("old", "new", "key", "says"),
    [
        ("fabric =", "fabrik =", "fabrik", "did you mean 'fabric'"),
        ('"roce"', '"roce."', "fabric", "did you mean 'roce'"),
        ('fabric = "roce"', "format = 2", "format", "needs a newer rdmalab"),
        ('fabric = "roce"', "seed = -1", "seed", ">= 0"),
        ('fabric = "roce"', "```toml", "not valid TOML", "line 2"),
        ('"rping"', '"rpnig"', "nodes.server.program", "did you mean 'rping'"),
        ('"rping"', '"gone.py"', "nodes.server.program", "gone.py"),
        ("start =", "hook = 'garbel'\nstart =", "nodes.client.hook", "did you mean 'garble'"),
        ("size", "siez", "nodes.client.args.siez", "did you mean 'size'"),
        ("4096", '"1g"', "nodes.client.args.size", "<= 268435456"),
        ("listen = true", "", "nodes.server.args", "either listen or connect"),
        ('t = "server"', 't = "sever"', "nodes.client.args.connect", "did you mean 'server'"),
        ("2048", "1500", "nodes.client.settings", "256, 512, 1024, 2048, 4096"),
        ("mtu", "cm.max_retry", "nodes.client.settings.cm.max_retry", "mean 'max_retries'"),
        ("0.25", '"0,25"', "nodes.client.start", "such as 250ms"),
        ("0.25", '"31d"', "nodes.client.start", "limit of 30 days"),
        ("start = 0.25", "copies = 5000", "nodes.client.copies", "<= 4096"),
        ("start = 0.25", "copies = 4096", "nodes.client", "the limit is 4096 nodes"),
        ("nodes.client", "nodes.trace", "nodes.trace", "another capture's name"),
        ("nodes.client", "nodes.Server", "nodes.Server", "another capture's name"),
        ("nodes.client", 'nodes."../x"', "nodes.../x", "no node name"),
        ('"drop"', '"dorp"', "faults[1]", "did you mean 'drop'"),
        ("rc.write", "rc.wirte", "faults[1].packet", "did you mean 'rc.write'"),
        ("0.05", "5", "faults[1].probability", "such as 5% or 0.05"),
        ("probability = 0.05", "from = 'clinet'", "faults[1].from", "did you mean 'client'"),
        ("probability = 0.05", "text = 'x'", "faults[1].text", "unknown key"),
        ("ESTABLISHED", "ESTABLISH", "expect[1].event", "did you mean 'ESTABLISHED'"),
        ('event = "ESTABLISHED"', "counter = 'timeout'", "expect[1].counter", "mean 'timeouts'"),
        ('event = "ESTABLISHED"', "status = 'RETRY_EXC'", "expect[1].status", "'RETRY_EXC_ERR'"),
        ('event = "ESTABLISHED"', "count = 1", "expect[1]", "exactly one of"),
        ('node = "client"', "at_least = 0", "expect[1]", "can never fail"),
        ('node = "client"', "after = 2\nbefore = 1", "expect[1]", "earlier than after"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_remedy(load, old, new, key, says):
    with pytest.raises(InputError) as refusal:
        load(changed(old, new))
    message = str(refusal.value)
    assert f"mine.toml: {key}: " in message
    assert says in message and "\n" not in message


@pytest.mark.parametrize(
    ("rule", "says"),
    [
        ("", "unknown action"),
        ("drop cm.rq", "did you mean 'cm.req'"),
        ("drop cm.req nht=1", "did you mean 'nth'"),
        ("drop cm.req nth=0", "not a count from 1"),
        ("drop cm.req cm.rep", "given twice"),
        ("drop * 1% probability=2%", "given twice"),
        ("drop * at=2s until=1s", "window is empty"),
        ("drop * by=1s", "goes with delay or reorder"),
        ("delay cm.req", "needs by="),
        ("kill server", "needs at=TIME or on=PACKET"),
        ("kill sever at=1s", "did you mean 'server'"),
        ("kill server at=1s for=1s", "goes with pause or link-down"),
        ("restart server after=1s", "no rule kills server"),
        ("fail-wr client status=SUCCESS", "must be an error"),
        ("fail-verb client verb=reg_m", "did you mean 'reg_mr'"),
        ("fail-verb client verb=reg_mr errno=ENOMEN", "did you mean 'ENOMEM'"),
    ],
)
def test_a_wrong_rule_is_quoted(load, rule, says):
    with pytest.raises(InputError) as refusal:
        load(faults=[rule])
    assert f"fault {rule!r}: " in str(refusal.value) and says in str(refusal.value)


def test_a_rule_may_have_spaces_and_capitals(load):
    fault = load(faults=["DROP  cm.req, CM.REP  Nth = 1, 3-4  5%"]).faults[-1]
    assert (fault.packet, fault.nth, fault.probability) == ("cm.req,cm.rep", ((1, 1), (3, 4)), 0.05)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", "'nodes' is missing"),
        ("[nodes]", "needs at least one"),
        (b"\x89PNG\0\xff", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * (5 << 20), "limit of 4 MiB"),
        (SAMPLE + "[[faults]]\n" * 1000, "faults: the limit is 1000"),
        (SAMPLE + "[[expect]]\n" * 1000, "expect: the limit is 1000"),
    ],
    ids=range(7),
)
def test_files_that_are_no_scenario_or_too_large(load, text, says):
    with pytest.raises(InputError, match=says):
        load(text)


def test_names_that_are_no_scenario(load, tmp_path):
    load()
    for name, says in [
        ("lost-rq", "did you mean 'lost-req'"),
        (tmp_path / "mien.toml", r"did you mean mine\.toml"),
        (tmp_path, "is a directory"),
    ]:
        with pytest.raises(InputError, match=says):
            load_scenario(name)


def test_too_many_processes_are_refused_before_any_starts(load):
    scenario = load(changed("start = 0.25", "copies = 250").partition("[[expect")[0])
    with pytest.raises(InputError, match="more than 250 nodes need --virtual"):
        run_scenario(scenario)


def test_set_reaches_arguments_and_settings(load):
    sets = ["nodes.client.args.size=1k,64", "nodes.client.mtu=256", "mtu=512", "cm.max_retries=2"]
    server, client = load(sets=sets).nodes.values()
    assert client.args["size"] == [1024, 64]
    assert (server.settings.mtu, client.settings.mtu) == (512, 256)
    assert server.settings.cm.max_retries == client.settings.cm.max_retries == 2


@pytest.mark.parametrize(
    ("assignment", "says"),
    [
        ("count", "expected KEY=VALUE"),
        ("count=3", r"under nodes\.NAME\.args"),
        ("nodes.clinet.args.count=1", "did you mean 'client'"),
    ],
)
def test_a_wrong_set(load, assignment, says):
    with pytest.raises(InputError, match=says):
        load(sets=[assignment])


def test_a_file_copied_from_markdown_or_a_page_reads_the_same(tmp_path):
    clean = 'faults = ["delay cm.req by=5ms"]\ngrace = "3 s"\n[nodes.a]\nprogram = "rping"\n'
    clean += "args.listen = true\n"

    def read(text):
        (tmp_path / "s.toml").write_text(text, encoding="utf-8")
        scenario = load_scenario(tmp_path / "s.toml")
        return (
            scenario.options,
            [(f.packet, f.by) for f in scenario.faults],
            scenario.nodes["a"].args,
        )

    in_strings = clean.replace("delay cm.req ", "delay\u00a0cm.req\u00a0").replace(
        "3 s", "3\u00a0s"
    )
    assert read(f"\n```toml\n{clean}```\n") == read(in_strings) == read(clean)
    with pytest.raises(InputError, match="line 3"):
        read("```\nseed = 1\noops\n```")
