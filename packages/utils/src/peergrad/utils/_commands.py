"""Runs a command, so that every failure that is not a bug ends in one line."""

import argparse
import itertools
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from peergrad.utils._errors import PeergradError, UsageError
from peergrad.utils._redaction import redact

_EXIT_FAILED, _EXIT_MISUSED, _EXIT_INTERRUPTED = 1, 2, 130


def run_command(
    name: str,
    configure: Callable[[argparse.ArgumentParser], None],
    arguments: Sequence[str] | None = None,
) -> int:
    """Returns the exit status: 0, 1 for a failure, 2 for a mistake, or 130 after Ctrl-C.

    `configure` adds the flags or subcommands, and names the function that gets the parsed flags,
    with `parser.set_defaults(run=function)`.
    """
    words = sys.argv[1:] if arguments is None else arguments
    try:
        try:
            parser = _Parser(prog=name)
            configure(parser)
            flags, unknown = parser.parse_known_args(words)
            name = flags.innermost_parser.prog
            if unknown:
                flags.innermost_parser.error(_describe_unknown(unknown[0]))
            _refuse_empty(words[: words.index("--")] if "--" in words else words)
            flags.run(flags)
        finally:
            print(end="", flush=True)
    except _ArgumentError as error:
        message = f"{_redact_all(str(error), words)}; see `{error.command} --help`"
        return _fail(error.command, message, _EXIT_MISUSED)
    except PeergradError as error:
        status = _EXIT_MISUSED if isinstance(error, UsageError) else _EXIT_FAILED
        return _fail(name, _redact_all(str(error), words), status)
    except OSError as error:
        _drop_unwritable_output()
        return _fail(name, _redact_all(_explain(error), words), _EXIT_FAILED)
    except KeyboardInterrupt:
        return _fail(name, "interrupted", _EXIT_INTERRUPTED)
    return 0


class _ArgumentError(Exception):
    """Carries argparse's complaint, and the command that it is about."""

    def __init__(self, command: str, message: str) -> None:
        super().__init__(message)
        self.command = command


class _Parser(argparse.ArgumentParser):
    """argparse makes the parsers of subcommands from the same class."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)
        self.set_defaults(innermost_parser=self)

    def error(self, message: str) -> NoReturn:
        raise _ArgumentError(self.prog, message)


def _describe_unknown(word: str) -> str:
    """Only a flag is named. Any other word may be part of a secret that the shell has split."""
    if flag := re.fullmatch(r"(--[a-z][a-z0-9_-]*|-[A-Za-z])(=.*)?", word):
        return f"unknown argument {flag[1]}"
    return "there is an argument too many"


def _redact_all(message: str, words: Sequence[str]) -> str:
    """argparse and the system quote what they were given, also after a `=` or a short flag."""
    for word in sorted(words, key=len, reverse=True):
        if flag := re.match(r"--[a-z-]+=", word):
            word = word[flag.end() :]
        if (hidden := redact(word)) != word:
            for part in word, os.path.normpath(word), word[2:]:
                message = message.replace(repr(part), hidden).replace(part, hidden)
    return message


def _refuse_empty(arguments: Sequence[str]) -> None:
    """As a path, an empty argument would mean the current folder, and as a list, nothing."""
    for before, word in itertools.pairwise(["", *arguments]):
        flag, equals, value = word.partition("=")
        if not word or (flag.startswith("--") and equals and not value):
            flag = flag or (before if before.startswith("--") and "=" not in before else "")
            which = f"the value of {flag}" if flag else "an argument"
            raise UsageError(f"{which} is empty; is a shell variable not set?")


def _fail(command: str, message: str, status: int) -> int:
    heading, *details = [line.strip() for line in message.splitlines()] or ["failed"]
    print(f"{command}: {heading} {'; '.join(details)}".rstrip(), file=sys.stderr)
    return status


def _explain(error: OSError) -> str:
    if isinstance(error, BrokenPipeError):
        return "the output's pipe was closed"
    reason = error.strerror or str(error) or type(error).__name__
    return f"{error.filename}: {reason}" if error.filename else reason


def _drop_unwritable_output() -> None:
    """Otherwise Python would try it again at exit, and report that too."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
