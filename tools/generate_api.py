"""Writes the pages in docs/api from the docstrings. With --check, it only compares them.

A package also exports names that are meant only for its siblings, so the pages show just the names,
members and keywords that the record in tests/api lists. The source is read and never imported.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "docs" / "api"
RECORDS = ROOT / "tests" / "api"
NOTICE = "<!-- `hatch run docs` writes this page from the docstrings. Edit those instead. -->"
LINE_LENGTH = 100

Definition = griffe.Object | griffe.Alias
Members = dict[str, set[str]]
"""For each member, the words of its recorded signature. The key "" stands for the name itself."""


def read_record(path: Path) -> dict[str, Members]:
    """Returns the recorded names of a module, each with its members."""
    names: dict[str, Members] = {}
    members: Members = {}
    for line in path.read_text().splitlines():
        name, *words = re.findall(r"\w+", re.sub(r"^\s*(class|async) ", "", line))
        if line.startswith(" "):
            members[name] = set(words)
        else:
            members = names[name] = {"": set(words)}
    return names


def load_source() -> griffe.Module:
    loader = griffe.GriffeLoader(
        search_paths=sorted(ROOT.glob("packages/*/src")),
        extensions=griffe.load_extensions("unpack_typeddict"),
        allow_inspection=False,
    )
    source = loader.load("peergrad", try_relative_path=False)
    assert isinstance(source, griffe.Module)
    return source


def resolve(definition: Definition) -> griffe.Object:
    return definition.final_target if isinstance(definition, griffe.Alias) else definition


def link_to_member(name: re.Match[str]) -> str:
    """Links a twin's "See `Class.member`" to the class, since an attribute has no heading."""
    return f"[{name[0]}](#{name[1].lower()})"


def docstring_of(definition: griffe.Object) -> str:
    """Returns the docstring as Markdown, with a list in place of each Google-style section."""
    if not definition.docstring:
        return ""
    blocks = []
    for section in griffe.Docstring(definition.docstring.value).parse("google", warnings=False):
        if isinstance(section.value, str):
            blocks.append(re.sub(r"(?<=See )`(\w+)\.(\w+)`", link_to_member, section.value))
            continue
        blocks.append(f"{section.kind.value.capitalize()}:")
        labels = (getattr(each, "name", None) or each.annotation for each in section.value)
        items = (
            f"- {f'`{label}`: ' if label else ''}{' '.join(each.description.split())}"
            for label, each in zip(labels, section.value, strict=True)
        )
        blocks.append("\n".join(items))
    return "\n\n".join(blocks)


def default_of(parameter: griffe.Parameter) -> str:
    """Returns the default, with a constant's value in place of its private name."""
    default = parameter.default
    if isinstance(default, griffe.ExprName) and parameter.function:
        try:
            constant = parameter.function.modules_collection[default.canonical_path]
        except KeyError:
            return str(default)
        if constant.is_attribute:
            default = constant.value
    return "..." if re.search(r"\b(_|[A-Z_]{4,}\b|field\()", str(default)) else str(default)


def signature_of(name: str, function: griffe.Function, recorded: set[str]) -> str:
    kinds = griffe.ParameterKind
    stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    parts: list[str] = []
    for each in function.parameters:
        if each.name not in recorded:
            continue
        if each.kind in stars:
            parts.append(stars[each.kind] + each.name)
            continue
        if each.kind == kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        parts.append(each.name if each.default is None else f"{each.name}={default_of(each)}")
    start = "async " * ("async" in function.labels) + name
    result = "" if str(function.returns) == "None" else f" -> {function.returns}"
    line = f"{start}({', '.join(parts)}){result}"
    if len(line) > LINE_LENGTH:
        line = f"{start}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"
    return f"```py\n{line}\n```"


def member_docstring(owner: griffe.Class, name: str, twin: griffe.Class | None) -> str:
    """A member without a docstring takes that of a base class, or of the other twin."""
    classes = [owner, *owner.mro(), *([twin, *twin.mro()] if twin else [])]
    texts = (docstring_of(resolve(each.members[name])) for each in classes if name in each.members)
    return next(filter(None, texts), "")


def describe_class(
    owner: griffe.Class, module: griffe.Module, record: dict[str, Members]
) -> Iterator[str]:
    members = record[owner.name]
    is_async = owner.name.startswith("Async")
    twin_name = owner.name.removeprefix("Async") if is_async else f"Async{owner.name}"
    twin = resolve(module[twin_name]) if twin_name in record else None
    assert twin is None or isinstance(twin, griffe.Class)
    bases = [each.name for each in owner.mro() if each.name in record or "Error" in each.name]

    constructor = resolve(owner["__init__"]) if "__init__" in owner.all_members else None
    if "__init__" in members and isinstance(constructor, griffe.Function):
        yield signature_of(owner.name, constructor, members["__init__"])
    yield docstring_of(owner)
    if bases:
        yield f"It is a subclass of `{bases[0]}`."

    inherited = {name for base in bases for name in record.get(base, ())}
    names = [name for name in members if name not in {"", "__init__", *inherited}]
    if "Enum" in str(owner.bases):
        names = list(owner.attributes)
    found = {name: resolve(owner[name]) for name in names if name in owner.all_members}
    # Docstrings refer to the order of the fields, so members keep that of the source.
    names.sort(key=lambda name: (found[name].lineno or 0) if name in found else 0)
    methods = {name: each for name in names if isinstance(each := found.get(name), griffe.Function)}
    arguments = members.get("__init__", set())
    attributes = []
    for name in (name for name in names if name not in methods):
        text = " ".join(member_docstring(owner, name, twin).split())
        if text or name not in arguments:
            attributes.append(f"- `{name}`" + (f": {text}" if text else ""))
    yield "\n".join(attributes)
    for name, method in methods.items():
        yield f"#### {owner.name}.{name}"
        yield signature_of(name, method, members[name])
        text = member_docstring(owner, name, twin)
        is_repeat = is_async and twin and text == member_docstring(twin, name, owner)
        if is_repeat and name in record[twin_name]:
            text = f"See [`{twin_name}.{name}`](#{twin_name.lower()}{name})."
        yield text


def describe_module(module: griffe.Module, record: dict[str, Members]) -> Iterator[str]:
    names = [name for name in record if not module[name].is_module]
    # An async twin follows its blocking twin, and the errors come last.
    names.sort(key=lambda name: (name.endswith("Error"), name.removeprefix("Async"), len(name)))
    yield f"## {module.path}"
    yield docstring_of(module)
    yield ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
    for name in names:
        yield f"### {name}"
        definition = resolve(module[name])
        if isinstance(definition, griffe.Class):
            yield from describe_class(definition, module, record)
            continue
        if isinstance(definition, griffe.Function):
            yield signature_of(name, definition, record[name][""])
        elif isinstance(definition, griffe.Attribute):
            yield f"```py\n{name} = {definition.value}\n```"
        yield docstring_of(definition)


def make_pages() -> dict[Path, str]:
    """Returns the text of each package's page, which covers its public submodules too."""
    source = load_source()
    pages: dict[str, list[str]] = {}
    for path in sorted(RECORDS.glob("peergrad.*.txt"), key=lambda path: path.stem):
        parts = path.stem.split(".")[1:]
        blocks = pages.setdefault(parts[0], [NOTICE, f"# The API of peergrad-{parts[0]}"])
        blocks.extend(filter(None, describe_module(source[parts], read_record(path))))
    return {PAGES / f"{name}.md": "\n\n".join(blocks) + "\n" for name, blocks in pages.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is out of date")
    is_check = parser.parse_args().check
    stale = {
        path: text
        for path, text in make_pages().items()
        if not path.exists() or path.read_text(encoding="utf-8") != text
    }
    for path, text in stale.items():
        if is_check:
            print(f"{path.relative_to(ROOT)} is out of date; run `hatch run docs`", file=sys.stderr)
        else:
            path.write_text(text, encoding="utf-8")
    return int(is_check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
