"""With offloading, the inner optimizer keeps its state, and steps fp32 weights, on the CPU.

The copies stand in for the parameters only while it steps or loads. At all other times its
`param_groups` and `state` name the model's own, as `zero_grad` and `GradScaler` expect.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from peergrad.averaging import copy_across, move
from peergrad.optim._state._tree import at_least_float32

_CPU = torch.device("cpu")


class MasterWeights:
    """These are the weights that the optimizer steps. Without `offload`, they are the model's."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor], *, offload: bool
    ) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._offload = offload
        self._copies: dict[int, torch.Tensor] = {}
        self.add_precision = offload and any(map(_is_narrow, parameters))
        """If they hold more than the weights do, they are part of the shared state."""
        for moments in optimizer.state.values() if offload else ():
            moments.update({k: _on_cpu(v) for k, v in moments.items() if torch.is_tensor(v)})

    def state(self) -> dict[int, torch.Tensor]:
        copies = sorted(self._copies.items())
        return {index: copy for index, copy in copies if _is_narrow(self._parameters[index])}

    def forget(self) -> None:
        self._copies = {}

    @torch.no_grad()
    def load(self, state: Mapping[int, torch.Tensor]) -> None:
        """Call it once the weights and the optimizer have been loaded."""
        self.forget()
        self._make_copies(state)
        for index, copy in self._copies.items():
            copy.copy_(state[index])

    @contextmanager
    def in_optimizer(self, needed: Iterable[int]) -> Iterator[list[torch.Tensor]]:
        """Yields what the optimizer now holds in the place of each parameter."""
        self._make_copies(needed)
        masters = [self._copies.get(index, each) for index, each in enumerate(self._parameters)]
        # torch refuses to step the CPU's tensors in a way that a device's graph could capture.
        groups = self._optimizer.param_groups if self._offload else []
        capturable = [group for group in groups if group.get("capturable")]
        try:
            for group in capturable:
                group["capturable"] = False
            self._replace(self._parameters, masters)
            yield masters
        finally:
            for group in capturable:
                group["capturable"] = True
            try:
                self._replace(masters, self._parameters)
            except KeyboardInterrupt:
                self._replace(masters, self._parameters)
                raise

    def of(self, index: int) -> torch.Tensor:
        self._make_copies([index])
        return self._copies.get(index, self._parameters[index])

    @torch.no_grad()
    def write_back(self, stepped: Iterable[int]) -> None:
        for index in filter(self._copies.__contains__, stepped):
            parameter = self._parameters[index]
            # Rounded here, so that peers with any device get the same bits.
            copy_across([(parameter, self._copies[index].to(parameter.dtype))])

    @torch.no_grad()
    def absorb_edits(self, indices: Iterable[int]) -> None:
        """Takes over each value of these parameters that is no longer what we wrote there."""
        for index in filter(self._copies.__contains__, indices if self._copies else ()):
            master, weight = self._copies[index], move(self._parameters[index], _CPU)
            torch.where(master.to(weight.dtype) == weight, master, weight, out=master)

    def _make_copies(self, needed: Iterable[int]) -> None:
        """A parameter is copied only when it is first stepped, so that frozen ones cost nothing."""
        for index in needed if self._offload else ():
            parameter = self._parameters[index]
            if index not in self._copies and (_is_narrow(parameter) or not parameter.is_cpu):
                self._copies[index] = _on_cpu(parameter.detach()).requires_grad_()

    def _replace(self, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> None:
        """Wherever Ctrl-C cuts it short, another call finishes it or undoes it."""
        if not self._copies:
            return
        swap = {one: other for one, other in zip(old, new, strict=True) if one is not other}
        for group in self._optimizer.param_groups:
            group["params"] = [swap.get(each, each) for each in group["params"]]
        state = self._optimizer.state
        for key in [key for key in state if key in swap]:
            state[swap[key]] = state[key]
            del state[key]


def _is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize < 4


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    dtype = at_least_float32(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
    return tensor.to("cpu", dtype)
