"""Steps a server's optimizer with its callers' gradients, and with each of those only once."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from peergrad.utils import InternalError

# A caller repeats a request within minutes, and a server counts at most some hundreds a second.
MAX_REMEMBERED_REQUESTS = 2**16
# Past this, the squares that Adam keeps would overflow, and no weight would ever move again.
MAX_NORM = 1e18


class Trainer:
    """All the trained modules of a server share one."""

    def __init__(self, optimizer: torch.optim.Optimizer, max_grad_norm: float | None) -> None:
        self.optimizer, self._max_grad_norm = optimizer, max_grad_norm
        self._parameters = {each for group in optimizer.param_groups for each in group["params"]}
        self.counted: dict[bytes, None] = {}
        """It has the ids of the latest backward requests that have counted, oldest first."""
        self.steps = 0
        self.revision = 0
        """Unlike `steps`, it also counts loads, and never goes back."""
        self.is_intact = True
        """It is False once the optimizer has raised, perhaps halfway through the weights."""

    def trained_among(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        return [each for each in parameters if each.requires_grad and each in self._parameters]

    def step(self, parameters: Sequence[nn.Parameter], requests: Iterable[bytes]) -> bool:
        """Returns False, and changes nothing, if their gradients are not finite or are huge."""
        gradients = [each.grad for each in parameters if each.grad is not None]
        if not (norm := _norm_of(gradients)) < MAX_NORM:
            return False
        if self._max_grad_norm is not None and norm > self._max_grad_norm:
            for each in gradients:
                each.mul_(self._max_grad_norm / norm)
        try:
            self.optimizer.step()
        except Exception as error:
            self.is_intact = False
            text = f"the ModuleServer has stopped, since its optimizer raised {error!r}"
            raise InternalError(text) from error
        # Fused optimizers, and those that write to `.data`, would leave kept graphs looking valid.
        torch.autograd.graph.increment_version(parameters)
        self.steps += 1
        self.revision += 1
        self.counted |= dict.fromkeys(requests)
        while len(self.counted) > MAX_REMEMBERED_REQUESTS:
            del self.counted[next(iter(self.counted))]
        return True


def _norm_of(gradients: Sequence[torch.Tensor]) -> float:
    dense = (each.coalesce().values() if each.is_sparse else each for each in gradients)
    norms = [
        torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32))
        for each in dense
    ]
    if not norms:
        return 0.0
    return float(torch.linalg.vector_norm(torch.stack([each.to(norms[0]) for each in norms])))
