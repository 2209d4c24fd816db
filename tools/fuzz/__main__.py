"""Fuzzes one family of parsers, or each in turn: `python -m tools.fuzz all --seconds 120`."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parents[2]
OUTPUT = ROOT / ".hatch" / "fuzz"
# Each is a module beside this one, with a list called PARSERS.
TARGETS = ("multiaddr", "multistream", "noise", "yamux", "rpc", "records", "admission")
HANG_SECONDS = 20


def fuzz(name: str, seconds: int, replay: Path | None) -> None:
    """Never returns, since libFuzzer ends the process."""
    with atheris.instrument_imports(include=["peergrad"]):
        from tools.fuzz._target import Target

        target = Target(importlib.import_module(f"tools.fuzz.{name}").PARSERS)
    corpus = OUTPUT / name
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    options = [
        f"-max_total_time={seconds}",
        f"-timeout={HANG_SECONDS}",
        f"-artifact_prefix={corpus}-",
        "-keep_seed=1",  # Also those that add no coverage, as forgeries start from them.
        "-print_final_stats=1",
    ]
    atheris.Setup([sys.argv[0], *options, str(replay or corpus)], target.run)
    atheris.Fuzz()


def fuzz_all(seconds: int) -> list[str]:
    """Returns the targets that failed."""
    command = [sys.executable, "-m", "tools.fuzz", f"--seconds={seconds}"]
    return [name for name in TARGETS if subprocess.run([*command, name], cwd=ROOT).returncode]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
    parser.add_argument("target", choices=[*TARGETS, "all"])
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run only this saved input")
    arguments = parser.parse_args()
    if arguments.target != "all":
        fuzz(arguments.target, arguments.seconds, arguments.replay)
    elif arguments.replay:
        parser.error("--replay needs the target that saved the input")
    elif failed := fuzz_all(arguments.seconds):
        sys.exit(f"failed: {', '.join(failed)}; see above, and the inputs in {OUTPUT}")


if __name__ == "__main__":
    main()
