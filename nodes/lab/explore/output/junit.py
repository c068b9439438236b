"""An exploration as JUnit XML, which CI systems show: a test case for each failure."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from nodes.base.errors import printable
from nodes.base.stacks import with_stacks
from nodes.lab.explore.report import Exploration, Failure
from wire.analysis.formatting import count


def junit(found: Exploration) -> bytes:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=f"rdmalab explore {printable(found.scenario)}")
    for number, failure in enumerate(found.failures, 1):
        _add_failure(_case(suite, found, f"failure {number} ({failure.kind})"), failure)
    if not found.failures:
        case = _case(suite, found, "explore")
        if found.stopped:
            SubElement(case, "skipped" if found.ok else "error", message=printable(found.stopped))
    said = [count(found.runs, "run"), *(f"leak: {one.node}: {one.refusal}" for one in found.leaks)]
    for name, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(name, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("tests", str(len(suite)))
    SubElement(suite, "system-out").text = printable("\n".join(said))
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _case(suite: Element, found: Exploration, name: str) -> Element:
    return SubElement(suite, "testcase", classname=printable(found.scenario), name=name)


def _add_failure(case: Element, failure: Failure) -> None:
    lines = [*with_stacks(failure.text, failure.stacks), f"in {count(failure.runs, 'run')}"]
    lines += [f"fault: {rule}" for rule in failure.faults]
    lines += [f"replay: {failure.replay}"] if failure.replay else []
    element = SubElement(case, "failure", type=failure.kind, message=printable(lines[0]))
    element.text = printable("\n".join(lines))
    for stack in failure.stacks[:1]:
        for frame in (one for one in stack.frames if one.line and one.place == stack.location):
            case.attrib |= {"file": printable(frame.file), "line": str(frame.line)}
