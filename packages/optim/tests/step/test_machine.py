"""The step's races, as transcripts of one peer's `StepMachine`.

In a transcript, a line after `>` is an event or a change to the other peers, and the lines below it
are the actions that must follow. The peer under test is A. Each `hN` is step N of one history, with
10 samples a step; `weak1` and `strong1` are other first steps, with 5 and 15. `final1` is one that
ended the run, and `empty1` an empty round after `h1`. After a change to the protocol,
`REWRITE_TRANSCRIPTS=1 pytest` writes what the machine does now, for review as a diff.
"""

import os
from dataclasses import fields, replace
from pathlib import Path
from random import Random

import pytest

from peergrad.averaging import NoContributorsError
from peergrad.optim._progress._absentees import Absences
from peergrad.optim._progress._end import End
from peergrad.optim._progress._phases import SUCCESSORS, Phase
from peergrad.optim._progress._status import Pace, Report, Status
from peergrad.optim._progress._view import RunView
from peergrad.optim._state._history import History
from peergrad.optim._step import _messages as m
from peergrad.optim._step._limits import StepLimits
from peergrad.optim._step._machine import StepMachine
from peergrad.p2p import Identity
from peergrad.utils import MismatchError, NetworkError

TRANSCRIPTS = sorted(Path(__file__).with_name("transcripts").glob("*.txt"))
PEERS = dict(zip("ABCD", sorted(Identity(random=Random(i)).peer_id for i in range(4)), strict=True))
HISTORIES = {"own0": History(digest=bytes([1] * 16)), "h0": History(digest=bytes(16))}
for step in range(1, 4):
    HISTORIES[f"h{step}"] = HISTORIES[f"h{step - 1}"].extend(10, b"")
HISTORIES["weak1"] = HISTORIES["h0"].extend(5, b"weak")
HISTORIES["strong1"] = HISTORIES["h0"].extend(15, b"strong")
HISTORIES["final1"] = HISTORIES["h0"].extend(5, b"final").with_end(True)
HISTORIES["empty1"] = HISTORIES["h1"].extend_by_empty_round(b"")
NAMES = {value: name for name, value in (PEERS | HISTORIES).items()}
NAMES |= {history.digest: name for name, history in HISTORIES.items()}
STEADY = Pace(batch_size=1, samples_per_second=1.0)


class Script:
    """Its public methods, the machine's events and the names above are a transcript's words."""

    def __init__(self):
        self._now, self._reports, self._ignored, self._lines = 0.0, {}, set(), []
        self._machine = None

    def arrive(self, history, phase=Phase.ARRIVING, min_peers=1, takes_local_steps=False):
        status = Status(phase=phase, history=history, config_digest=b"ours", ticket=5)
        options = {"min_peers": min_peers, "takes_local_steps": takes_local_steps}
        self._machine = StepMachine(PEERS["A"], "run", status, limits=StepLimits(), **options)

    def settled(self, history, **options):
        self.arrive(history, **options)
        self._machine.handle(m.Restart(history), self._view(), self._now)

    def peer(self, peer, phase, history, pace=STEADY, config_digest=b"ours", **others):
        status = Status(
            phase=phase, history=history, pace=pace, config_digest=config_digest, **others
        )
        self._reports[peer] = Report.of(status, self._now, self._reports.get(peer))
        self._feed(m.News())

    def gone(self, peer):
        del self._reports[peer]
        self._feed(m.News())

    def wait(self, seconds):
        """Only the machine's own timers wake it, so a missing one shows."""
        end = self._now + seconds
        while self._machine.wake_at is not None and self._machine.wake_at <= end:
            assert self._machine.wake_at > self._now
            self._now = self._machine.wake_at
            self._feed(m.News(), f"at {self._now:g}: ")
        self._now = end

    def absent(self, *silent, **others):
        self._feed(m.Surveyed(Absences(silent=silent, **others)))
        self._feed(m.News())

    def run(self, text):
        words = vars(m) | dict(Phase.__members__) | PEERS | HISTORIES
        words |= {each.__name__: each for each in (End, Pace, NetworkError, MismatchError)}
        words |= {"NoContributorsError": NoContributorsError}
        words |= {name: getattr(self, name) for name in dir(self) if name[0] != "_"}
        for line in text.splitlines():
            if not line.startswith(" "):
                self._lines.append(line)
            if line.startswith(">") and (event := eval(line[1:], words)) is not None:
                self._feed(event)
        return "\n".join(self._lines) + "\n"

    def _view(self):
        return RunView(config_digest=b"ours", reports=dict(self._reports), ignored=self._ignored)

    def _feed(self, event, prefix=""):
        before = self._machine.position.status
        for action in self._machine.handle(event, self._view(), self._now):
            self._lines.append(f"    {prefix}{describe(action, before)}")
            if isinstance(action, m.Ignore):
                self._ignored.add(action.donor)


def describe(action, before):
    if isinstance(action, m.Announce):
        status, plain = action.status, Status(phase=before.phase, history=before.history)
        plain = replace(plain, config_digest=b"ours", ticket=5)
        extras = {
            each.name: getattr(status, each.name)
            for each in fields(Status)[3:]
            if getattr(status, each.name) != getattr(plain, each.name)
        }
        extras |= {"samples": status.pace.samples} if status.pace != before.pace else {}
        words = [f"{name}={show(value)}" for name, value in extras.items()]
        return " ".join(["Announce", status.phase.name, show(status.history), *words])
    words = [f"{name}={show(value)}" for name, value in vars(action).items() if value]
    return " ".join([type(action).__name__, *words])


def show(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{show(key)}: {show(each)}" for key, each in value.items()) + "}"
    if isinstance(value, frozenset):
        value = sorted(value)
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(show, value)) + "]"
    if isinstance(value, float):
        return f"{value:g}"
    text = NAMES.get(value, str(value))
    for name, peer in PEERS.items():
        text = text.replace(str(peer), name)
    return text


@pytest.mark.parametrize("path", TRANSCRIPTS, ids=lambda path: path.stem)
def test_the_machine_follows_its_transcript(path):
    actual = Script().run(path.read_text())
    if os.environ.get("REWRITE_TRANSCRIPTS"):
        path.write_text(actual)
    assert actual == path.read_text()


def test_the_transcripts_make_every_move_in_the_table_of_phases(monkeypatch):
    made, enter = set(), StepMachine._enter

    def note_move(machine, phase, **changes):
        if phase is not machine.position.status.phase:
            made.add((machine.position.status.phase, phase))
        enter(machine, phase, **changes)

    monkeypatch.setattr(StepMachine, "_enter", note_move)
    for path in TRANSCRIPTS:
        Script().run(path.read_text())
    allowed = {(one, other) for one, others in SUCCESSORS.items() for other in others}
    assert made == allowed - {(Phase.WATCHING, Phase.REPORTING)}  # That is an observer's.
