"""docs/troubleshooting.md quotes only what the source can say."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GAP = "…"


def quoted_messages():
    """Yields the quotes that open a paragraph, up to its colon."""
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    for entry in re.findall(r"\n\n(`.*?)(?=\n\n|\Z)", page, re.DOTALL):
        quotes = re.match(r"(`[^`\n]+`,\s)*`[^`\n]+`:", entry)
        assert quotes, entry
        yield from re.findall("`(.+?)`", quotes[0])


def texts_in(node):
    """With a gap for each field of an f-string or of a log's format. Docstrings do not count."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return
        case ast.Constant(value=str(text)):
            yield re.sub("%[dsr]", GAP, text)
        case ast.JoinedStr(values=parts):
            yield "".join(each.value if isinstance(each, ast.Constant) else GAP for each in parts)
    for child in ast.iter_child_nodes(node):
        yield from texts_in(child)


@pytest.mark.large
def test_each_quoted_message_is_in_the_source():
    paths = [*ROOT.glob("packages/*/src/**/*.py"), *ROOT.glob("src/**/*.py")]
    texts = "\n".join(text for path in paths for text in texts_in(ast.parse(path.read_bytes())))
    quotes = list(quoted_messages())
    assert quotes
    assert [quote for quote in quotes if quote not in texts] == []
