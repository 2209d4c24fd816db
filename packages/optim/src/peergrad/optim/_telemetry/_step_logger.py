"""Tells the user of each step, and of any work that does not count."""

import logging
import math
import sys
from collections.abc import Callable

from peergrad.optim._local._updates import Round, Snapshot, Update
from peergrad.optim._state._history import History
from peergrad.p2p import PeerId

logger = logging.getLogger("peergrad.optim")


class StepLogger:
    """It belongs to the training thread, and logs each update as that applies it."""

    def __init__(self, us: PeerId, *, verbose: bool) -> None:
        self._us = us
        self._verbose = verbose
        self._had_company = False
        self._ignored_steps = 0

    def joined(self, history: History, *, has_company: bool) -> None:
        self._had_company = has_company
        logger.info("this peer starts at step %d", history.step)

    def stepped(self, update: Round, samples_per_second: Callable[[], float]) -> None:
        result, step = update.result, update.history.step
        if update.is_replayed:
            how = "replayed"
        else:
            how = f"the round took {sum(result.seconds.values()):.2f} s"
            if reason := result.excluded.get(self._us):
                logger.warning("step %d is taken without our samples: %s", step, reason)
            if len(result.metadata) == 1 and (self._had_company or result.excluded):
                reasons = sorted(set(result.excluded.values())) or ["they have gone, or are behind"]
                logger.warning(
                    "step %d is taken without any other peer: %s", step, "; ".join(reasons)
                )
        self._had_company = len(result.metadata) > 1 or update.is_replayed
        if not (self._verbose or logger.isEnabledFor(logging.INFO)):
            return
        peers = "1 peer" if len(result.weights) == 1 else f"{len(result.weights)} peers"
        rate = samples_per_second()
        self._tell(
            f"step {step}: {update.samples:,} samples from {peers}, "
            f"{result.weights.get(self._us, 0):,.0f} of them ours; "
            f"{rate:{',.0f' if rate >= 10 else '.2g'}} samples/s; {how}"
        )

    def finished(self, history: History, total_steps: int, *, ours: int | None) -> None:
        self._ignored_steps = 0
        self._tell(f"the run has finished at step {history.step}, with {history.samples:,} samples")
        if ours is not None and ours > total_steps:
            logger.warning(
                "the run has finished at step %d, before this peer's total_steps=%d; to take it "
                "further, resume from its checkpoint",
                history.step,
                ours,
            )

    def ignored_step(self, history: History) -> None:
        """A loop that waits for a later step would otherwise spin in silence."""
        self._ignored_steps += 1
        if self._ignored_steps > 1 and math.log10(self._ignored_steps).is_integer():
            logger.warning(
                "the last %d calls of step() have changed nothing, since the run has finished at "
                "step %d; end the loop once `opt.finished`, or raise total_steps",
                self._ignored_steps,
                history.step,
            )

    def fell_behind(
        self, head: History, first: Update, step: int, *, offered: int, dropped: int
    ) -> None:
        """We have got from `head` to `step`, by downloads of which this was the `first`.

        `offered` samples were meant for the step after `head`, and `dropped` for later ones.
        """
        if isinstance(first, Snapshot):
            logger.warning(
                "this peer was at step %d, and has loaded step %d from the others; its last %d "
                "samples, and any steps that are not in their history, are given up",
                head.step,
                step,
                offered + dropped,
            )
        # We may have lost touch with a round just as it committed.
        elif lost := dropped + (0 if self._us in first.result.weights else offered):
            logger.warning(
                "this peer was at step %d, and has replayed the others' rounds up to step %d; "
                "its last %d samples are given up",
                head.step,
                step,
                lost,
            )

    def _tell(self, line: str) -> None:
        if not self._verbose or (logger.hasHandlers() and logger.isEnabledFor(logging.INFO)):
            logger.info("%s", line)
        elif logger.hasHandlers():
            # Past the logger's level, which belongs to the user and to every peer in the process.
            logger.handle(logger.makeRecord(logger.name, logging.INFO, __file__, 0, line, (), None))
        else:
            print(line, file=sys.stderr)
