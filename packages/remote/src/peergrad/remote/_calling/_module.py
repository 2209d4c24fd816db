"""`RemoteModule` stands for a module that other peers serve."""

from typing import Any, NoReturn

from torch import nn

from peergrad.averaging import CodecChoice
from peergrad.dht import DHT
from peergrad.remote._calling._caller import Call, Caller, run_eagerly
from peergrad.utils import PeergradError, require_name


class RemoteModule(nn.Module):
    """Calls the best server of `name`, with autograd, and goes on with another if that one fails.

    Arguments and outputs are tensors and plain values, in any nesting of dicts, lists and tuples.
    The outputs are on the device of the inputs. An error in the module is a `RemoteError`.

    Args:
        codec: Encodes the inputs, the outputs and the gradients of both.
        timeout: The seconds after which a pass raises `DeadlineError`. By default it waits for as
            long as a server is alive, and says so in the log.
        patience: The seconds that a pass waits while no server answers, before `NoServerError`.
    """

    def __init__(
        self,
        dht: DHT,
        name: str,
        *,
        codec: str | CodecChoice = "none",
        timeout: float | None = None,
        patience: float = 30.0,
    ) -> None:
        super().__init__()
        self.name = require_name("name", name)
        self._caller = Caller(dht, codec, timeout=timeout, patience=patience)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return run_eagerly(self._call, Call(self.name, arguments, keywords))

    def _call(self, call: Call) -> Any:
        outcomes = self._caller.forward([call], training=self.training)
        if isinstance(outcomes[0], PeergradError):
            raise outcomes.pop()  # type: ignore[misc]
        return self._caller.attach([outcomes[0]], _raise)[0]

    def extra_repr(self) -> str:
        return repr(self.name)


def _raise(losses: dict[int, PeergradError]) -> NoReturn:
    raise losses.popitem()[1]
