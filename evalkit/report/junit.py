"""Writes JUnit XML, which CI servers show as tests."""

from collections import defaultdict
from dataclasses import dataclass
from xml.etree import ElementTree

from evalkit.gate.verdict import Verdict
from evalkit.text import join_items, printable, split_items


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    status: str
    reason: str
    figures: str


def render_cases(cases: list[Case]) -> str:
    """Return XML in which only APPROVED passes: a skipped test would let INCONCLUSIVE through."""
    suites = defaultdict(list)
    for case in cases:
        suites[printable(case.suite)].append(case)
    root = ElementTree.Element("testsuites", _counts(cases), name="evalkit")
    for name, suite_cases in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", _counts(suite_cases), name=name)
        for case in suite_cases:
            names = {"classname": name, "name": printable(case.name)}
            test = ElementTree.SubElement(suite, "testcase", names)
            text = "\n".join(map(printable, [*split_items(case.reason), *case.figures.split("\n")]))
            if case.status == Verdict.APPROVED:
                ElementTree.SubElement(test, "system-out").text = text
            else:
                tag = "error" if case.status == Verdict.ERROR else "failure"
                facts = {"type": str(case.status), "message": printable(join_items(case.reason))}
                ElementTree.SubElement(test, tag, facts).text = text
    ElementTree.indent(root)
    return ElementTree.tostring(root, "us-ascii", xml_declaration=True).decode()


def _counts(cases: list[Case]) -> dict[str, str]:
    errors = sum(case.status == Verdict.ERROR for case in cases)
    failures = sum(case.status != Verdict.APPROVED for case in cases) - errors
    return {"tests": str(len(cases)), "failures": str(failures), "errors": str(errors)}
