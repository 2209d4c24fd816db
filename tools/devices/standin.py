"""A stand-in accelerator, whose tensors hold real values in the host's memory.

As on a GPU, they refuse to mix with the CPU's, their memory is limited, and their operations are
only queued. A new tensor holds NaN until its operation has run. It cannot show a kernel that some
real device lacks, nor memory that an allocator reuses too early. It rests on an experimental hook.
"""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

from peergrad.averaging._codecs._bound import BoundCodec
from peergrad.averaging._tensors import _bus, _device
from peergrad.utils import map_leaves
from tools.devices.streams import StandinStream, current, lock

NAME = "standin"
aten = torch.ops.aten
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.start_step,
    aten.arange.default,
    aten.arange.start,
)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """These say what kind of device it stands in for."""

    defers: bool = True
    """Without this, each operation runs at once, which takes half the time."""
    has_float64: bool = True
    divides_exactly: bool = True
    only_thread: threading.Thread | None = None
    """No other may run an operation, as on MPS."""


class Memory:
    """Each object is an allocation, which a tensor shares with its views. The class counts them."""

    used = peak = pinned = 0
    limit: int | None = None

    def __init__(self, nbytes: int) -> None:
        self._nbytes = 0
        with lock:
            if Memory.limit is not None and nbytes and Memory.used + nbytes > Memory.limit:
                raise torch.OutOfMemoryError(f"the stand-in is out of memory for {nbytes} bytes")
            self._nbytes, Memory.used = nbytes, Memory.used + nbytes
            Memory.peak = max(Memory.peak, Memory.used)

    def __del__(self) -> None:
        type(self).used -= self._nbytes


class StandinTensor(torch.Tensor):
    """It wraps the CPU tensor that has its values."""

    held: torch.Tensor
    memory: Memory

    @staticmethod
    def __new__(cls: Any, inner: torch.Tensor, memory: Memory) -> Any:
        self: Any = torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            strides=inner.stride(),
            storage_offset=inner.storage_offset(),
            dtype=inner.dtype,
            device=torch.device(NAME, 0),
        )
        self.held, self.memory = inner, memory
        return self

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, *args, **(kwargs or {}))

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{NAME}:{self.detach().cpu()!r}"

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().cpu().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


traits = Traits()
_pinned: set[int] = set()
_libraries: list[torch.library.Library] = []


def is_installed() -> bool:
    return bool(_libraries)


@cache
def install() -> torch.device:
    """The hook gives no streams and no pinned memory, so this replaces torch's for those."""
    # An older torch lacks it, and must still be able to run the tests on a real device.
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(NAME)
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for factory in _FACTORIES:
        library.impl(factory, partial(_dispatch, factory), "PrivateUse1")
    library.impl("_copy_from", lambda a, b, *rest: _copy(b, a, *rest), "PrivateUse1")
    _libraries.append(library)
    vars(torch.accelerator).update(
        current_stream=lambda device=None: current.stream,
        set_stream=partial(setattr, current, "stream"),
        synchronize=lambda device=None: current.stream.synchronize(),
    )
    torch.Tensor.pin_memory = _pin  # type: ignore[method-assign, assignment]
    # The engine's own thread would run a backward pass on another stream.
    torch.autograd.set_multithreading_enabled(False)
    return torch.device(NAME, 0)


@contextmanager
def having(**changes: Any) -> Iterator[None]:
    """Changes its `Traits` for the block, and has the project find them out anew."""
    before = traits
    try:
        _set_traits(replace(traits, **changes))
        yield
    finally:
        _set_traits(before)


def _set_traits(new: Traits) -> None:
    global traits
    current.stream.synchronize()
    traits = new
    _device.SINGLE_THREADED.discard(NAME)
    if new.only_thread is not None:
        _device.SINGLE_THREADED.add(NAME)
    _device.Device.of.cache_clear()
    _bus._pool_of.cache_clear()
    BoundCodec._verdicts.clear()


def _pin(tensor: torch.Tensor) -> torch.Tensor:
    def unpin(address: int, nbytes: int) -> None:
        _pinned.discard(address)
        Memory.pinned -= nbytes

    copy = tensor.clone()
    _pinned.add(_address(copy))
    Memory.pinned += copy.nbytes
    weakref.finalize(copy.untyped_storage(), unpin, _address(copy), copy.nbytes)
    return copy


def _dispatch(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.inference_mode(False), torch.no_grad():
        # Inference mode leaves these whole, and `to` or `reshape` may be a view or a copy.
        if op.is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op.is_view:
            return _wrap(op(*_unwrap(args), **kwargs), {_address(args[0].held): args[0].memory})
        if traits.only_thread not in (None, threading.current_thread()):
            raise SystemError(f"{op} was called on a second thread")
        if op is aten.copy_.default and len({isinstance(x, StandinTensor) for x in args[:2]}) > 1:
            return _copy(*args, **kwargs)
        if torch.device(kwargs.get("device") or NAME).type != NAME:
            return _leave(op, args, kwargs)
        if not traits.divides_exactly and op is aten.div_.Tensor:
            return args[0].mul_(1 / args[1])
        return _compute(op, args, kwargs)


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    """Only a copy with pinned memory is left in the queue."""
    into, values = (x.held if isinstance(x, StandinTensor) else x for x in (target, source))
    on_host = values if isinstance(target, StandinTensor) else into
    current.stream.enqueue(partial(into.copy_, values))
    if not (non_blocking and traits.defers and _address(on_host) in _pinned):
        current.stream.synchronize()
    return target


def _leave(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Its result is on another device."""
    if op is aten._to_copy.default:
        current.stream.synchronize()
    return op(*_unwrap(args), **kwargs)


def _compute(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = _tensors_in([args, kwargs])
    ours = [each for each in tensors if isinstance(each, StandinTensor)]
    takes_indices = op in (aten.index.Tensor, aten.index_put_.default)
    if not takes_indices and any(each.is_cpu and each.dim() for each in tensors):
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")
    options = kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs
    work = partial(op, *_unwrap(args), **_unwrap(options))
    known = {_address(each.held): each.memory for each in ours}
    if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
        current.stream.synchronize()
        return _wrap(work(), known)
    if torch.Tag.inplace_view in op.tags:
        work()
        return return_and_correct_aliasing(op, args, kwargs, args[0])  # type: ignore[no-untyped-call]
    # These cannot be run twice. Batch norm writes to its statistics, though its schema denies it.
    runs_once = torch.Tag.nondeterministic_seeded in op.tags or "batch_norm" in op.name()
    if is_eager := runs_once or not traits.defers:
        current.stream.run_until(current.stream.end)
    if op._schema.is_mutable:
        work() if is_eager else current.stream.enqueue(work)
        return _written(op, args, kwargs)
    # A first run, on whatever the inputs hold now, tells us the shapes.
    wrapped = _wrap(result := work(), known)
    new = {i: x for i, x in enumerate(_tensors_in(result)) if _address(x) not in known}
    if new and not is_eager:
        for each in new.values():
            each.fill_(torch.nan if each.is_floating_point() else 0)
        if "empty" not in op.name():
            current.stream.enqueue(partial(_fill_in, work, new))
    return wrapped


def _fill_in(work: Any, results: Mapping[int, torch.Tensor]) -> None:
    values = _tensors_in(work())
    for position, result in results.items():
        result.copy_(values[position])


def _written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns what an operation in place would, without running it."""
    names = [each.name for each in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    written = [given[each.name] for each in op._schema.arguments if each.is_write]
    count = len(op._schema.returns)
    return tuple(written[:count]) if count > 1 else written[0] if count else None


def _wrap(result: Any, known: Mapping[int, Memory]) -> Any:
    def wrap(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.dtype == torch.float64 and not traits.has_float64:
            raise TypeError("the stand-in has no float64")
        memory = known.get(_address(leaf)) or Memory(leaf.untyped_storage().nbytes())
        return StandinTensor(leaf, memory)

    return map_leaves(result, wrap)


def _unwrap(tree: Any) -> Any:
    def unwrap(leaf: Any) -> Any:
        if isinstance(leaf, StandinTensor):
            return leaf.held
        # A kernel takes the host's numbers as they are when it is queued.
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(tree, unwrap)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    map_leaves(tree, leaves.append)
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def _address(tensor: torch.Tensor) -> int:
    address: int = tensor.untyped_storage()._cdata
    return address


def waits() -> int:
    return StandinStream.waits
