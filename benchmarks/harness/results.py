"""The benchmarks keep their slow results, and hold all results to targets."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tools.worker import ROOT

DOCS = ROOT / "docs" / "internals"


class KeptResults:
    """Keeps results in the JSON file of `--resume`, or with no path only for this run."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._results = json.loads(path.read_text()) if path and path.exists() else {}

    def __contains__(self, key: str) -> bool:
        return key in self._results

    def __getitem__(self, key: str) -> Any:
        return self._results[key]

    def __setitem__(self, key: str, result: Any) -> None:
        self._results[key] = result
        if self._path:
            self._path.write_text(json.dumps(self._results))


def report_targets(targets: Mapping[str, bool]) -> int:
    """Prints whether each was met, and returns the exit status."""
    print()
    for name, is_met in targets.items():
        print(f"{'Met' if is_met else 'MISSED'}: {name}")
    return int(not all(targets.values()))
