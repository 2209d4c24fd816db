"""The names, members, arguments and flags that the user docs show, against their record in `api/`.

Run as a program, it writes the record anew. A thing counts as shown if it is recorded already, or
if one page has both its name and its owner's as code, so a common word may be recorded by chance.
The API pages are not read, because they are written from the record. Nor are the internals, which
also name private things.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
import tomllib
import typing
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[2]
RECORDS = ROOT / "tests" / "api"
DOCS = "README.md", "docs/*.md", "packages/*/README.md", "examples/*.md", "examples/*.py"
SLOW_TO_IMPORT = {"peergrad.optim.lightning", "peergrad.optim.transformers"}
# Only the contract's own record has these, and not that of each strategy.
STRATEGY_CONTRACT = {"config", "manages_memory", "name", "start", "version"}


def words_of(path):
    """Those in its code. A name that is called there is also listed with its bracket."""
    code = path.read_text()
    if path.suffix == ".md":
        code = " ".join(text for _, text in re.findall(r"(`+)(.+?)\1", code, re.DOTALL))
    return {word for form in (r"\w+", r"\w+\(", r"--[\w-]+") for word in re.findall(form, code)}


PAGES = [words_of(path) for pattern in DOCS for path in ROOT.glob(pattern)]


def recorded():
    """Yields each recorded name, alone and together with each of its members and keywords."""
    for path in RECORDS.glob("peergrad.*.txt"):
        for line in path.read_text().splitlines():
            name, *words = re.findall(r"\w+", re.sub(r"^\s*(class|async) ", "", line))
            if not line.startswith(" "):
                owner = name
                yield from [(name,), *((each,) for each in words if line.startswith("class"))]
            else:
                yield (f"{owner}(",) if name == "__init__" else (owner, name)
            yield from ((owner, f"{each}=") for each in words)


RECORDED = set(recorded())


def is_shown(*words):
    """A keyword ends in "=", which sets it apart from a member in the record, but not on a page."""
    plain = [word.removesuffix("=") for word in words]
    return words in RECORDED or any(page.issuperset(plain) for page in PAGES)


def public_modules():
    for source in ROOT.glob("packages/*/src"):
        for path in source.rglob("*.py"):
            module = path.parent if path.stem == "__init__" else path.with_suffix("")
            parts = module.relative_to(source).parts
            if not any(part.startswith("_") for part in parts):
                yield ".".join(parts)


def is_ours(cls):
    return cls.__module__.startswith("peergrad.")


def parameters_of(function):
    """The keys of `**options: Unpack[...]` are keywords like any other."""
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_KEYWORD and typing.get_origin(each.annotation) is typing.Unpack:
            for key in typing.get_args(each.annotation)[0].__annotations__:
                yield inspect.Parameter(key, each.KEYWORD_ONLY, default=...)
        elif each.name != "self":
            is_plain = isinstance(each.default, str | int | float | tuple | None)
            default = each.default if is_plain or each.default is each.empty else ...
            yield each.replace(annotation=each.empty, default=default)


def describe_call(name, function, owner):
    """Callers depend on an argument that is required or has a position, whatever its name."""
    parameters = [
        each
        for each in parameters_of(function)
        if each.kind != each.KEYWORD_ONLY
        or each.default is each.empty
        or is_shown(owner, f"{each.name}=")
    ]
    text = f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...")
    return "async " * inspect.iscoroutinefunction(function) + text


def members_of(cls):
    for base in filter(is_ours, cls.__mro__):
        yield from [*vars(base), *inspect.get_annotations(base)]
        if "__init__" in vars(base) and not dataclasses.is_dataclass(base):
            yield from re.findall(
                r"self\.(\w+)(?=(?:, self\.\w+)*(?:: .+)? = )", inspect.getsource(base)
            )


def describe_class(name, cls, path):
    bases = [each.__name__ for each in cls.__mro__[1:] if is_shown(each.__name__)]
    yield f"class {name}" + f"({', '.join(bases)})" * issubclass(cls, Exception)
    # Users only receive some classes, and the docs give a blocking class's call for its async twin.
    if is_shown(name.removeprefix("Async") + "(") and inspect.isfunction(cls.__init__):
        yield "    " + describe_call("__init__", cls.__init__, name)
    is_strategy = path == "peergrad.optim" and "Strategy" in [name, *bases]
    for member in sorted(set(members_of(cls)) - (STRATEGY_CONTRACT if is_strategy else set())):
        if not member.startswith("_") and is_shown(name, member):
            value = getattr(cls, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield "    " + (describe_call(member, value, name) if is_method else member)


def describe_module(path):
    module = importlib.import_module(path)
    for name in sorted(filter(is_shown, module.__all__)):
        thing = getattr(module, name)
        if inspect.isclass(thing) and is_ours(thing):
            yield from describe_class(name, thing, path)
        else:
            yield describe_call(name, thing, name) if inspect.isfunction(thing) else name


def subcommands_of(parser):
    return next((each.choices for each in parser._actions if each.nargs == argparse.PARSER), {})


def parser_of(main, words):
    """The parser that would get `words`. A command adds its flags only once it is named."""
    stop = {"autospec": True, "side_effect": SystemExit}
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", **stop) as parse,
        pytest.raises(SystemExit),
    ):
        main(list(words))
    parser = parse.call_args.args[0]
    for word in words:
        parser = subcommands_of(parser)[word]
    return parser


def describe_command(main, words=()):
    parser = parser_of(main, words)
    yield parser.prog
    for each in sorted(parser._actions, key=lambda each: each.option_strings):
        flags = list(filter(is_shown, each.option_strings))
        if each.nargs != argparse.PARSER and (flags or not each.option_strings):
            facts = {key: vars(each)[key] for key in ("nargs", "choices", "required", "default")}
            facts["required"] &= each.nargs != argparse.REMAINDER  # Pythons differ on that.
            given = [f"{key}={value}" for key, value in facts.items() if value]
            if each.dest != "help":
                yield "    " + " ".join([*(flags or [each.metavar or each.dest]), *given])
    for word in sorted(filter(is_shown, subcommands_of(parser))):
        yield from describe_command(main, (*words, word))


def describe_commands():
    for path in ROOT / "pyproject.toml", *sorted(ROOT.glob("packages/*/pyproject.toml")):
        for main in tomllib.loads(path.read_text())["project"].get("scripts", {}).values():
            yield from describe_command(pkgutil.resolve_name(main))


def describe(subject):
    lines = describe_commands() if subject == "commands" else describe_module(subject)
    return "".join(f"{line}\n" for line in lines)


SUBJECTS = [*sorted(public_modules()), "commands"]


@pytest.mark.parametrize(
    "subject",
    [
        pytest.param(each, marks=[pytest.mark.examples] * (each in SLOW_TO_IMPORT))
        for each in SUBJECTS
    ],
)
def test_what_the_docs_show_is_as_recorded(subject):
    advice = "if docs/internals/releasing.md allows this change, run `hatch run docs`"
    assert (RECORDS / f"{subject}.txt").read_text() == describe(subject), advice


def test_each_public_module_has_a_record_and_none_has_gone():
    assert sorted(path.stem for path in RECORDS.glob("*.txt")) == sorted(SUBJECTS)


if __name__ == "__main__":
    texts = {RECORDS / f"{subject}.txt": describe(subject) for subject in SUBJECTS}
    for gone in set(RECORDS.glob("*.txt")) - set(texts):
        gone.unlink()
    for path, text in texts.items():
        path.write_text(text)
