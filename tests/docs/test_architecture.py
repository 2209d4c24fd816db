"""The path through the code in docs/internals/architecture.md."""

import ast
import re
from pathlib import Path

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
