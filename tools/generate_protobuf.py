"""Writes the Python code for each package's `.proto` files, or checks that it is current."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def generate() -> Iterator[tuple[Path, bytes]]:
    """Yields where each generated file belongs, and what it should hold."""
    for source_root in sorted(ROOT.glob("packages/*/src")):
        for proto in sorted(source_root.rglob("*.proto")):
            with tempfile.TemporaryDirectory() as output:
                command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{source_root}"]
                command += [f"--python_out={output}", f"--pyi_out={output}", str(proto)]
                subprocess.run(command, check=True)
                for file in sorted(Path(output).rglob("*_pb2.*")):
                    yield source_root / file.relative_to(output), file.read_bytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail if stale")
    check = parser.parse_args().check
    stale = {
        path: content
        for path, content in generate()
        if not path.exists() or path.read_bytes() != content
    }
    for path, content in stale.items():
        if check:
            print(f"{path.relative_to(ROOT)} is stale: run `hatch run proto:generate`")
        else:
            path.write_bytes(content)
    return int(check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
