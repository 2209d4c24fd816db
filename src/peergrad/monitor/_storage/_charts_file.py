"""Keeps the charts in the monitor's folder, so that they outlast its restart."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from peergrad.monitor._recording._time_series import SavedCharts, TimePoint
from peergrad.utils import UsageError, flush_to_disk

logger = logging.getLogger("peergrad.monitor")

NAME = "charts.json"
FORMAT = 1


class ChartsFile:
    """Use it only while you hold the folder's lock."""

    def __init__(self, folder: Path, run_id: str) -> None:
        self.path = folder / NAME
        self._run_id = run_id

    def read(self) -> SavedCharts:
        """A damaged file is set aside, since no run should go unwatched for its charts."""
        try:
            tree = json.loads(self.path.read_bytes())
            if tree["peergrad_charts"] > FORMAT:
                raise UsageError(f"a later version wrote {self.path}; upgrade peergrad for it")
            return _parse(tree) if tree["run_id"] == self._run_id else SavedCharts()
        except FileNotFoundError:
            return SavedCharts()
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from None
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError):
            aside = self.path.replace(self.path.with_suffix(".damaged"))
            logger.warning("the charts start afresh, since %s is damaged", aside)
            return SavedCharts()

    def write(self, charts: SavedCharts) -> None:
        tree = {"peergrad_charts": FORMAT, "run_id": self._run_id, **asdict(charts)}
        draft = self.path.with_name(f".{NAME}.draft")
        with draft.open("w", encoding="utf-8") as file:
            json.dump(tree, file)
            file.flush()
            flush_to_disk(file.fileno())
        draft.replace(self.path)


def _parse(tree: Any) -> SavedCharts:
    points = [
        TimePoint(
            time=float(each["time"]),
            global_step=int(each["global_step"]),
            throughput={name: float(rate) for name, rate in each["throughput"].items()},
            values={name: float(value) for name, value in each["values"].items()},
        )
        for each in tree["points"]
    ]
    return SavedCharts(
        points=points,
        samples_per_point=max(int(tree["samples_per_point"]), 1),
        global_step=int(tree["global_step"]),
        total_samples=int(tree["total_samples"]),
        finished=bool(tree["finished"]),
    )
