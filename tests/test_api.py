"""The public names, signatures and flags, against their record in `api/`.

Run as a program, it writes the record anew. The text is of our own making, since the `repr` of a
type or a signature differs between versions of Python and of the dependencies.
"""

import argparse
import ast
import enum
import functools
import importlib
import inspect
import itertools
import pkgutil
import sys
import tomllib
import types
import typing
from collections import ChainMap
from pathlib import Path
from unittest import mock

import pytest

from peergrad.dht import Key
from peergrad.p2p import Addresses

ROOT = Path(__file__).parent.parent
RECORDS = ROOT / "tests" / "api"
SLOW_TO_IMPORT = {"peergrad.optim.lightning", "peergrad.optim.transformers"}
# Other aliases are spelled out. These two would make most signatures unreadable.
ALIASES = {"Addresses": Addresses, "Key": Key}
NOT_FOR_CALLERS = {"__post_init__", "__repr__", "__slots__"}
LINE_LENGTH = 100


def public_modules():
    for source in ROOT.glob("packages/*/src"):
        for path in source.rglob("*.py"):
            module = path.parent if path.stem == "__init__" else path.with_suffix("")
            parts = module.relative_to(source).parts
            if not any(part.startswith("_") for part in parts):
                yield ".".join(parts)


MODULES = sorted(public_modules())


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "peergrad"


def is_public(cls):
    """Whether a user can import it."""
    homes = [sys.modules[name] for name in MODULES if name in sys.modules]
    return not is_ours(cls) or any(cls.__name__ in home.__all__ for home in homes)


def name_of(thing):
    """Another project's names have their shortest path, which outlasts moves between files."""
    name, module = thing.__name__, thing.__module__.lstrip("_")
    if is_ours(thing) or module in ("builtins", "typing", "collections.abc"):
        return name
    for path in itertools.accumulate(module.split("."), "{}.{}".format):
        if getattr(sys.modules.get(path), name, None) is thing:
            return f"{path}.{name}"
    return f"{module}.{name}"


def show_union(members, aliases):
    members = set(members)
    for name, alias in aliases.items():
        if (covered := set(typing.get_args(alias))) <= members:
            members = members - covered | {name}
    # typing's cache may give the members in the order of an equal union from elsewhere.
    return " | ".join(sorted(map(show, members), key=lambda text: (text == "None", text)))


def show(thing):
    """A type."""
    origin, arguments = typing.get_origin(thing), typing.get_args(thing)
    if origin in (typing.Union, types.UnionType):
        return show_union(arguments, ALIASES)
    if origin is typing.Unpack:
        return f"*{show(*arguments)}"
    if origin is typing.Literal:
        return f"Literal[{', '.join(sorted(map(repr, arguments)))}]"
    if origin is not None:
        return f"{name_of(origin)}[{', '.join(map(show, arguments))}]"
    match thing:
        case None | types.NoneType:
            return "None"
        case types.EllipsisType():
            return "..."
        case typing.ForwardRef():
            return thing.__forward_arg__
        case str():
            return thing
        case list():
            return f"[{', '.join(map(show, thing))}]"
        case typing.TypeVar() | typing.TypeVarTuple() | typing.ParamSpec():
            return thing.__name__
    return name_of(thing)


def show_value(value):
    if inspect.isroutine(value) or inspect.isclass(value):
        return name_of(value)
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(show_value, value)))}}}"
    if type(value).__repr__ is object.__repr__:
        return f"<{name_of(type(value))}>"
    return repr(value)


def parameters_of(signature):
    """The keys of `**options: Unpack[...]` are keywords like any other."""
    each_one = list(signature.parameters.values())
    is_keywords = False
    for each, following in itertools.zip_longest(each_one, each_one[1:]):
        is_unpacked = (
            each.kind is each.VAR_KEYWORD and typing.get_origin(each.annotation) is typing.Unpack
        )
        if (each.kind is each.KEYWORD_ONLY or is_unpacked) and not is_keywords:
            yield "*"
        is_keywords = is_unpacked or each.kind in (each.VAR_POSITIONAL, each.KEYWORD_ONLY)
        if is_unpacked:
            yield from keys_of(*typing.get_args(each.annotation))
            continue
        text = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name
        if each.annotation is not each.empty:
            text += f": {show(each.annotation)}"
        yield text if each.default is each.empty else f"{text} = {show_value(each.default)}"
        if each.kind is each.POSITIONAL_ONLY and (not following or following.kind != each.kind):
            yield "/"


def keys_of(typed_dict):
    for key, kind in typed_dict.__annotations__.items():
        yield f"{key}: {show(kind)}" + " = ..." * (key in typed_dict.__optional_keys__)


def describe_function(name, function):
    if overloads := typing.get_overloads(function):
        for overload in overloads:
            yield "@overload"
            yield from describe_signature(name, overload)
        return
    if getattr(function, "__isabstractmethod__", False):
        yield "@abstractmethod"
    yield from describe_signature(name, function)


def describe_signature(name, function):
    signature, inner = inspect.signature(function), inspect.unwrap(function)
    is_async = inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)
    if inner is not function and (
        inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
    ):
        yield "@contextmanager"
    parameters, returned = list(parameters_of(signature)), signature.return_annotation
    start = f"{'async ' * is_async}def {name}("
    end = ")" if returned is signature.empty else f") -> {show(returned)}"
    if len(line := start + ", ".join(parameters) + end) <= LINE_LENGTH:
        yield line
    else:
        yield from [start, *(f"    {each}," for each in parameters), end]


def describe_member(name, member):
    match member:
        case classmethod() | staticmethod():
            yield f"@{type(member).__name__}"
            yield from describe_function(name, member.__func__)
        case types.FunctionType():
            yield from describe_function(name, member)
        case property(fget=getter) | functools.cached_property(func=getter):
            kind = show(inspect.signature(getter).return_annotation)
            yield f"{name}: {kind}" + "  # read-only" * (not getattr(member, "fset", None))
        case _:
            yield f"{name} = {show_value(member)}"


def written_in(cls):
    """Its methods and attributes by its source, since what Python adds to a class varies."""
    [tree] = ast.parse(inspect.getsource(cls)).body
    for statement in tree.body:
        match statement:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                yield name
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def describe_class(name, cls):
    """What it has from a private base counts as its own, and that base is not named."""
    owners, bases = [cls], []
    for owner in owners:
        for base in owner.__bases__:
            (bases if is_public(base) else owners).append(base)
    # asyncio's loop is a private class that depends on the platform.
    shown = (next(c for c in base.__mro__ if c.__name__[0] != "_") for base in bases)
    named = [name_of(base) for base in shown if base is not object]
    if is_dataclass := "__dataclass_params__" in vars(cls):
        yield "@dataclass" + "(frozen=True)" * cls.__dataclass_params__.frozen
    yield f"class {name}" + f"({', '.join(named)})" * bool(named)
    if typing.is_typeddict(cls):
        yield from indented(keys_of(cls))
    elif issubclass(cls, enum.Enum):
        yield from indented(f"{each.name} = {each.value!r}" for each in cls)
    elif is_dataclass or issubclass(cls, tuple):  # Their fields are their arguments.
        yield from indented(describe_signature("__init__", cls))
        described = {"__init__", *inspect.signature(cls).parameters}
        yield from indented(describe_members(owners, described))
    else:
        yield from indented(describe_members(owners, described=set()))


def describe_members(owners, described):
    members = ChainMap(*map(vars, owners))
    hints = ChainMap(*map(inspect.get_annotations, owners))
    for name in sorted({name for owner in owners for name in written_in(owner)} - described):
        if name in NOT_FOR_CALLERS or (name.startswith("_") and not name.endswith("__")):
            continue
        if name in members and not inspect.ismemberdescriptor(members[name]):
            yield from describe_member(name, members[name])
        else:
            yield f"{name}: {show(hints[name])}" if name in hints else name


def indented(lines):
    return (f"    {line}" for line in lines)


def describe_name(name, thing):
    if inspect.ismodule(thing):
        return [f"import {name}"]
    if inspect.isclass(thing) and is_ours(thing):
        return describe_class(name, thing)
    if name in ALIASES:
        return [f"{name} = {show_union(typing.get_args(thing), aliases={})}"]
    if inspect.isfunction(thing):
        return describe_function(name, thing)
    return [f"{name} = {show(thing) if typing.get_origin(thing) else show_value(thing)}"]


def describe_module(name):
    module = importlib.import_module(name)
    return join(describe_name(each, getattr(module, each)) for each in sorted(module.__all__))


def join(blocks):
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


class ParsingBegan(BaseException):
    pass


def parser_of(main, words):
    """The parser that would get `words`. A command adds its flags only once it is named."""

    def stop(parser, *_):
        raise ParsingBegan(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        pytest.raises(ParsingBegan) as began,
    ):
        main(words)
    [parser] = began.value.args
    for word in words:
        parser = subcommands_of(parser)[word]
    return parser


def subcommands_of(parser):
    choosers = [each for each in parser._actions if each.nargs == argparse.PARSER]
    return choosers[0].choices if choosers else {}


def describe_flag(action):
    value = f"{{{','.join(map(str, action.choices))}}}" if action.choices else action.metavar
    value = value or action.dest.upper()
    shapes = {None: "{}", "?": "[{}]", "*": "[{} ...]", "+": "{} ..."}
    values = [value] * action.nargs if isinstance(action.nargs, int) else [value]
    text = " ".join([*action.option_strings, *map(shapes.get(action.nargs, "{}").format, values)])
    notes = {
        "required": action.required and action.option_strings,
        f"default {action.default}": action.nargs != 0 and action.default not in (None, [], ()),
        f"alone {action.const}": action.nargs == "?" and action.const is not None,
    }
    noted = ", ".join(note for note, applies in notes.items() if applies)
    return f"{text}  # {noted}" if noted else text


def describe_command(main, words=()):
    parser = parser_of(main, list(words))
    actions = [each for each in parser._actions if each.dest != "help"]
    positional = [each for each in actions if not each.option_strings]
    flags = sorted(describe_flag(each) for each in actions if each.option_strings)
    arguments = [describe_flag(each) for each in positional if each.nargs != argparse.PARSER]
    choices = [
        f"{'one' if group.required else 'at most one'} of "
        + ", ".join(sorted(each.option_strings[0] for each in group._group_actions))
        for group in parser._mutually_exclusive_groups
    ]
    yield [parser.prog, *indented([*arguments, *flags, *choices])]
    for word in sorted(subcommands_of(parser)):
        yield from describe_command(main, (*words, word))


def describe_commands():
    projects = [ROOT / "pyproject.toml", *sorted(ROOT.glob("packages/*/pyproject.toml"))]
    return join(
        block
        for path in projects
        for main in tomllib.loads(path.read_text())["project"].get("scripts", {}).values()
        for block in describe_command(pkgutil.resolve_name(main))
    )


def describe(subject):
    return describe_commands() if subject == "commands" else describe_module(subject)


SUBJECTS = [*MODULES, "commands"]


@pytest.mark.parametrize(
    "subject",
    [
        pytest.param(each, marks=[pytest.mark.examples] if each in SLOW_TO_IMPORT else [])
        for each in SUBJECTS
    ],
)
def test_the_api_is_as_recorded(subject):
    advice = "if docs/compatibility.md allows this change, run `hatch run record-api`"
    assert (RECORDS / f"{subject}.txt").read_text() == describe(subject), advice


def test_each_public_module_has_a_record_and_none_has_gone():
    assert sorted(path.stem for path in RECORDS.glob("*.txt")) == sorted(SUBJECTS)


if __name__ == "__main__":
    RECORDS.mkdir(exist_ok=True)
    texts = {RECORDS / f"{subject}.txt": describe(subject) for subject in SUBJECTS}
    for gone in set(RECORDS.glob("*.txt")) - set(texts):
        gone.unlink()
    for path, text in texts.items():
        path.write_text(text)
