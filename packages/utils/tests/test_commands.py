import pytest

from peergrad.utils import NetworkError, UsageError, run_command


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (UsageError("a mistake"), 2, "a mistake"),
        (NetworkError("cannot:\n  a: why\n  b: why"), 1, "cannot: a: why; b: why"),
        (PermissionError(13, "Permission denied", "a file"), 1, "a file: Permission denied"),
        (OSError(98, "Address already in use"), 1, "Address already in use"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_is_one_line_and_a_status(capsys, error, status, line):
    def run(_):
        raise error

    assert run_command("tool", lambda parser: parser.set_defaults(run=run), []) == status
    assert capsys.readouterr() == ("", f"tool: {line}\n")


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        run_command("tool", lambda parser: parser.set_defaults(run=lambda _: 1 / 0), [])
