"""The one part of the local state that other threads touch."""

import threading
from collections.abc import Callable

import torch

from peergrad.averaging import PackedState
from peergrad.optim._local._updates import Round, Snapshot
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._description import Description
from peergrad.optim._state._history import History
from peergrad.optim._state._shards import is_sharded
from peergrad.optim._state._tree import layout_of
from peergrad.optim._strategy._algorithm import Agenda, Work
from peergrad.utils import ProtocolError

MAX_STATE_BYTES_A_WEIGHT_BYTE = 64
STATE_ALLOWANCE_BYTES = 2**28


class StateSource:
    """A source serves the shared state, and checks what donors send. Any thread may use it."""

    def __init__(
        self, replica: Replica, work: Work, description: Description, history: History
    ) -> None:
        self._replica = replica
        self._work = work
        self.description = description
        self.history = history
        self.is_torn = False
        self.is_sharded = replica.is_sharded
        self.lock = threading.Lock()
        self.before_gathering: Callable[[], None] = lambda: None

    def reusable_weights(self) -> list[torch.Tensor | None]:
        """Returns our tensor for each of a snapshot's first ones, which we may hold already."""
        return [None if is_sharded(each) else each for each in self._replica.weights.values()]

    def round_bytes(self, *, contributors: int) -> int:
        slots = self._work.slots(Agenda.of(self._replica.trainable, self.history.step))
        return sum(slot.kept_bytes(contributors) for slot in slots)

    def snapshot(self) -> Snapshot:
        """A sharded replica must be asked on the training thread, since it gathers."""
        if self.is_sharded:
            self.before_gathering()
        with self.lock:
            state = self._replica.lasting(self._work.shared_state())
            return Snapshot(self.history, state, self._replica.trainable)

    def check_snapshot(self, snapshot: Snapshot) -> None:
        theirs = Description.of(snapshot.state, self.description.strategy)
        if theirs.digest() != self.description.digest():
            raise ProtocolError("its snapshot is not of the model that it announced")
        # Only their names show that parameters of equal shapes are in another order.
        self.description.require_like(theirs, "the run")
        if len(snapshot.trainable or b"") != len(self._replica.parameters):
            raise ProtocolError("a snapshot does not say which parameters are trained")
        if not self._work.fits(snapshot.state):
            raise ProtocolError("in a snapshot, the strategy's state does not fit the model")
        weight_bytes = sum(weight.nbytes for weight in snapshot.state["weights"].values())
        limit = MAX_STATE_BYTES_A_WEIGHT_BYTE * weight_bytes + STATE_ALLOWANCE_BYTES
        if sum(tensor.nbytes for tensor in PackedState.of(snapshot.state).tensors) > limit:
            raise ProtocolError(f"a snapshot is larger than {limit:,} bytes")

    def check_round(self, update: Round) -> None:
        buffers = dict(enumerate(self._replica.buffers.layouts))
        if len(update.trainable) != len(self._replica.parameters):
            raise ProtocolError("a replayed round does not fit the model")
        slots = self._work.slots(Agenda.of(update.trainable, update.parent.step))
        layouts = [slot.kept_layout(len(update.result.weights)) for slot in slots]
        if list(map(layout_of, update.means)) != layouts or any(
            layout_of(each) != buffers.get(index) for index, each in update.buffers.items()
        ):
            raise ProtocolError("a replayed round does not fit the model")
