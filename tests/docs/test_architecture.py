"""The path through the code in docs/internals/architecture.md, and the table of phases."""

import ast
import re
from pathlib import Path

from peergrad.optim._progress._phases import SUCCESSORS

PAGE = Path(__file__).parents[2] / "docs" / "internals" / "architecture.md"


def defines(path, dotted_name):
    scope = ast.parse(path.read_text())
    for name in dotted_name.split("."):
        scope = next((each for each in scope.body if getattr(each, "name", None) == name), None)
        if scope is None:
            return False
    return True


def test_each_name_is_in_the_file_that_it_links_to():
    links = re.findall(r"\[`([\w.]+)`\]\((\S+?\.py)\)", PAGE.read_text())
    assert links
    assert [name for name, path in links if not defines(PAGE.parent / path, name)] == []


def test_the_table_of_phases_is_the_codes():
    page = PAGE.with_name("step.md").read_text()
    rows = re.findall(r"^\| `([A-Z]+)` \|.*\| (yes|no) \|(.*)\|$", page, re.MULTILINE)
    assert {name: (settled, set(re.findall(r"\w+", rest))) for name, settled, rest in rows} == {
        phase.name: ("yes" if phase.is_settled else "no", {each.name for each in successors})
        for phase, successors in SUCCESSORS.items()
    }
