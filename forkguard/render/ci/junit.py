"""JUnit XML: a test case for each finding, and one for whether the job was seen."""

from __future__ import annotations

import re
from collections import Counter
from typing import Iterable
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from forkguard._util.text import printable
from forkguard.render.outcome import Item, Outcome

# XML cannot hold U+FFFE or U+FFFF. GitLab and Jenkins attach a file at "[[ATTACHMENT|".
_NOT_TEXT = re.compile(r"[\ufffe\uffff]|\[(?=\[ATTACHMENT\|)")


def _text(*lines: str) -> str:
    text = "\n".join(map(printable, lines))
    return _NOT_TEXT.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _add_result(case: Element, fails: bool, kind: str, message: str, lines: Iterable[str]) -> None:
    result = SubElement(case, "failure" if fails else "skipped", message=_text(message))
    result.text = _text(*lines)
    if fails:
        result.set("type", _text(kind))


def _add_item(suite: Element, item: Item, names: Counter[str]) -> None:
    finding = item.finding
    name = _text(item.label)
    names[name] += 1  # GitLab shows only the first case of a name.
    name += f" ({names[name]})" if names[name] > 1 else ""
    case = SubElement(suite, "testcase", classname="forkguard", name=name, time="0")
    if frame := item.repository_line:
        case.attrib.update(file=_text(frame.file), line=str(frame.line))
    why_skipped = f"accepted by {finding.accepted}" if finding.accepted else "below --fail-on"
    message = finding.title if item.fails else f"{why_skipped}: {finding.title}"
    _add_result(case, item.fails, finding.problem, message, item.lines)


def render(outcome: Outcome) -> str:
    root = Element("testsuites", name="forkguard")
    suite = SubElement(root, "testsuite", name="forkguard")
    names: Counter[str] = Counter()
    for item in outcome.items:
        _add_item(suite, item, names)
    seen = SubElement(suite, "testcase", classname="forkguard", name="the job was seen", time="0")
    if outcome.gaps:
        _add_result(seen, outcome.gaps_fail, "not-seen", outcome.gaps[0], outcome.gaps)
    SubElement(seen, "system-out").text = _text(*outcome.notes, outcome.conclusion)

    for element in (root, suite):
        element.attrib.update(
            tests=str(len(suite)),
            failures=str(len(suite.findall("*/failure"))),
            errors="0",
            skipped=str(len(suite.findall("*/skipped"))),
            time="0",
        )
    # Write ASCII, so that the result does not depend on the locale.
    document = ElementTree.tostring(root, encoding="us-ascii").decode("ascii")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{document}\n'
