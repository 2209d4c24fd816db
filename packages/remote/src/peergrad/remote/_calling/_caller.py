"""Runs passes from the user's thread, several at once, and makes them part of autograd's graph."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias, TypeVar

import torch
import xxhash

from peergrad.averaging import CodecChoice, EncodedTree, Outline, as_codec, move, name_of_codec
from peergrad.dht import DHT
from peergrad.optim import tensors_in
from peergrad.remote._calling._client import ModuleClient, Receipt
from peergrad.remote._trees import with_tensors
from peergrad.remote._wire_pb2 import Pass
from peergrad.utils import (
    ClosedError,
    InternalError,
    PeergradError,
    ProtocolError,
    UsageError,
    drop_tracebacks,
    require_number,
)

T = TypeVar("T")

OnLosses: TypeAlias = Callable[[dict[int, PeergradError]], None]
"""It hears which backward passes have failed. Unless it raises, their gradients count as zero."""

_Gradients: TypeAlias = list[torch.Tensor | None]


class Call(NamedTuple):
    """Names a module and its arguments."""

    name: str
    arguments: Sequence[Any]
    keywords: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Answered:
    """Holds a forward pass whose outputs are not yet part of the graph."""

    outline: Outline
    inputs: list[torch.Tensor]
    outputs: Any
    receipt: Receipt


@dataclass(frozen=True, kw_only=True)
class _Pending:
    """Describes a pass until its backward pass. It holds no tensor, so the graph can free those."""

    receipt: Receipt
    outline: Outline
    input_count: int
    output_count: int


class Caller:
    """Any number of threads may use it at once. Copies of a model share it."""

    def __init__(
        self,
        dht: DHT,
        codec: str | CodecChoice,
        *,
        timeout: float | None,
        patience: float,
        refuses_nan: bool = False,
    ) -> None:
        """With `refuses_nan`, a pass fails if it answers finite gradients with others."""
        if not isinstance(dht, DHT):
            raise UsageError(f"dht must be a DHT, not {type(dht).__name__}")
        self._node, self._codec = dht.node, as_codec(codec)
        self._codec_name, self._random = name_of_codec(self._codec), dht.node.core.runtime.random
        self._refuses_nan = refuses_nan
        self.client = ModuleClient(
            dht.core,
            self._codec,
            timeout=None if timeout is None else require_number("timeout", timeout),
            patience=require_number("patience", patience, allow_zero=True),
        )
        self._node.adopt(self.client, owner=self)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise UsageError("a remote module cannot be pickled; save the model's state_dict() instead")

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._node.run(coroutine)

    def forward(self, calls: Sequence[Call], *, training: bool) -> list[Answered | PeergradError]:
        # The seed follows torch's generator, so activation checkpointing and `manual_seed` work.
        seed = xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().data)
        trees = [{"inputs": (tuple(call.arguments), call.keywords)} for call in calls]
        tensors = list(map(tensors_in, trees))
        encoded = [self._encode_inputs(call.name, t) for call, t in zip(calls, trees, strict=True)]
        passes = [
            self._describe(call.name, own, seed, training=training)
            for call, own in zip(calls, tensors, strict=True)
        ]
        outcomes = self.run(_settle(self.client.forward, list(zip(passes, encoded, strict=True))))
        results: list[Answered | PeergradError] = []
        for outcome, own, sent in zip(outcomes, tensors, encoded, strict=True):
            if isinstance(outcome, PeergradError):
                results.append(outcome)
                continue
            try:
                outputs = _decode_outputs(*outcome, _device_of(own))
            except ProtocolError as error:
                results.append(error)
            else:
                results.append(
                    Answered(outline=sent.outline, inputs=own, outputs=outputs, receipt=outcome[1])
                )
        if any(isinstance(each, Answered) and each.receipt.has_drawn for each in results):
            torch.rand((), device="cpu")  # As after a local module, the next seed is another.
        return results

    def attach(self, passes: Sequence[Answered], on_losses: OnLosses) -> list[Any]:
        """Returns the outputs of each. Their backward passes will run at the same time."""
        outputs = [tensors_in(each.outputs) for each in passes]
        places = [(n, i) for n, each in enumerate(passes) for i in each.receipt.differentiable]
        if not places:
            return [each.outputs for each in passes]
        pending = [
            _Pending(
                receipt=each.receipt,
                outline=each.outline,
                input_count=len(each.inputs),
                output_count=len(own),
            )
            for each, own in zip(passes, outputs, strict=True)
        ]
        attached = _RemotePasses.apply(  # type: ignore[no-untyped-call]
            partial(self._backward, pending, on_losses),
            [outputs[n][i] for n, i in places],
            torch.empty(0, device="cpu", requires_grad=True),  # A server may train on integers.
            *(tensor for each in passes for tensor in each.inputs),
        )
        for (n, i), tensor in zip(places, attached, strict=True):
            outputs[n][i] = tensor
        return [with_tensors(each.outputs, own) for each, own in zip(passes, outputs, strict=True)]

    def _describe(
        self, name: str, inputs: Sequence[torch.Tensor], seed: int, *, training: bool
    ) -> Pass:
        kind, needs_graph = _device_of(inputs).type, torch.is_grad_enabled()
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return Pass(
            name=name,
            id=self._random.randbytes(16),
            seed=xxhash.xxh3_64_intdigest(name.encode(), seed),
            codec=self._codec_name,
            training=training,
            autocast=str(torch.get_autocast_dtype(kind)).removeprefix("torch.") if is_cast else "",
            expects_backward=needs_graph,
            differentiable=[i for i, e in enumerate(inputs) if needs_graph and e.requires_grad],
        )

    def _encode_inputs(self, name: str, tree: Any) -> EncodedTree:
        try:
            return EncodedTree.of(tree, self._codec)
        except UsageError as error:
            raise UsageError(f"the arguments of {name!r} cannot be sent: {error}") from None

    def _backward(
        self,
        passes: Sequence[_Pending],
        on_losses: OnLosses,
        saved: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor | None],
    ) -> _Gradients:
        rest_saved, rest_gradients = iter(saved), iter(gradients)
        inputs = [[next(rest_saved) for _ in range(each.input_count)] for each in passes]
        requests, sent = {}, {}
        for index, each in enumerate(passes):
            given = {position: next(rest_gradients) for position in each.receipt.differentiable}
            if any(gradient is not None for gradient in given.values()):
                tree = {"gradients": [given.get(position) for position in range(each.output_count)]}
                sent[index], encoded = tensors_in(tree), EncodedTree.of(tree, self._codec)
                requests[index] = each.receipt, self._random.randbytes(16), encoded

        def send(again: dict[int, EncodedTree | None]) -> dict[int, Any]:
            arguments = [(*requests[index], tree) for index, tree in again.items()]
            outcomes = self.run(_settle(self.client.backward, arguments)) if again else []
            return dict(zip(again, outcomes, strict=True))

        outcomes = send(dict.fromkeys(requests))
        outcomes |= send(
            {
                index: EncodedTree.of(passes[index].outline.fill(inputs[index]), self._codec)
                for index, outcome in outcomes.items()
                if outcome is None
            }
        )
        results: list[_Gradients] = [[None] * each.input_count for each in passes]
        losses = {i: each for i, each in outcomes.items() if isinstance(each, PeergradError)}
        for index in outcomes.keys() - losses.keys():
            try:
                call = passes[index].receipt.call
                answer = _decode_gradients(outcomes[index], call, inputs[index])
                if self._refuses_nan:
                    _require_finite(tensors_in(answer), [*inputs[index], *sent[index]], call)
                results[index] = answer
            except ProtocolError as error:
                losses[index] = error
        if losses:
            try:
                on_losses(losses)
            finally:
                del outcomes, losses  # The error's traceback would hold them in a cycle.
        return [gradient for each in results for gradient in each]


class _RemotePasses(torch.autograd.Function):
    """Its outputs have been computed already, so only its backward pass does any work."""

    @staticmethod
    def forward(
        context: Any,
        run_backward: Callable[..., _Gradients],
        outputs: list[torch.Tensor],
        anchor: torch.Tensor,
        *inputs: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        context.run_backward = run_backward
        context.save_for_backward(*inputs)
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UsageError(
                "a remote module has no second derivative, so create_graph cannot work"
            )
        return None, None, None, *context.run_backward(context.saved_tensors, gradients)


async def _settle(
    method: Callable[..., Coroutine[Any, Any, T]], arguments: Sequence[Sequence[Any]]
) -> list[T | PeergradError]:
    """Makes all the calls at once. An error that concerns only one call is its outcome."""

    async def settle(own: Sequence[Any]) -> T | PeergradError:
        try:
            return await method(*own)
        except (ClosedError, InternalError):
            raise
        except PeergradError as error:
            drop_tracebacks(error)
            return error

    if len(arguments) == 1:
        return [await settle(arguments[0])]
    return await asyncio.gather(*map(settle, arguments))


def run_eagerly(function: Callable[..., T], *arguments: Any) -> T:
    """`torch.compiler.disable` takes seconds to import its compiler, so it is no decorator here."""
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return function(*arguments)


def is_finite(tensor: torch.Tensor) -> bool:
    """A sum is far quicker than a mask, but it may overflow."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _require_finite(answer: list[torch.Tensor], given: list[torch.Tensor], call: Pass) -> None:
    """In float16 an overflow is how a `GradScaler` finds its scale, so it must see that."""
    may_overflow = call.autocast == "float16" or any(e.dtype == torch.float16 for e in given)
    if not (may_overflow or all(map(is_finite, answer))) and all(map(is_finite, given)):
        raise ProtocolError(f"{call.name!r} has answered finite gradients with NaN or infinity")


def _device_of(inputs: Sequence[torch.Tensor]) -> torch.device:
    return next((each.device for each in inputs if not each.is_cpu), torch.device("cpu"))


def _decode_outputs(tree: EncodedTree, receipt: Receipt, device: torch.device) -> Any:
    shapes, positions = tree.outline.shapes.tensors, receipt.differentiable
    inexact = {i for i, e in enumerate(shapes) if e.is_floating_point() or e.is_complex()}
    is_expected = receipt.call.expects_backward or not positions
    match tree.decode(device):
        case {"outputs": outputs, **rest} if (
            not rest and is_expected and positions == sorted(inexact.intersection(positions))
        ):
            return outputs
    raise ProtocolError(f"{receipt.server.peer} sent malformed outputs of {receipt.call.name!r}")


def _decode_gradients(tree: EncodedTree, call: Pass, inputs: Sequence[torch.Tensor]) -> _Gradients:
    wanted = [inputs[position] for position in call.differentiable]
    match tree.decode(_device_of(inputs)):
        case {"gradients": list(given)} if len(given) == len(wanted) and all(
            each is None or (isinstance(each, torch.Tensor) and each.shape == like.shape)
            for each, like in zip(given, wanted, strict=True)
        ):
            moved = {
                position: None if each is None else move(each, inputs[position].device)
                for position, each in zip(call.differentiable, given, strict=True)
            }
            return [moved.get(position) for position in range(len(inputs))]
    raise ProtocolError(f"a server of {call.name!r} sent gradients that do not fit the inputs")
