"""A call's tensors are checked and encoded where they are, one at a time."""

from collections.abc import Sequence
from functools import partial

import torch

from peergrad.averaging._codecs._buckets import Bucket, BucketPlan
from peergrad.averaging._codecs._codec import Codec
from peergrad.averaging._tensors._bus import copy_across, copy_to_host
from peergrad.averaging._tensors._checks import FiniteChecks, NotFiniteError
from peergrad.averaging._tensors._device import Device, Fence
from peergrad.averaging._tensors._memory import PayloadPool
from peergrad.utils import UsageError


class EncodedTensors:
    """Takes the place of the tensors in `average`, for a caller that cannot hold them all.

    `add` each tensor in turn, or none if the weight is zero, and then `finish`, all on the thread
    that computes them. The call then writes no tensor, and `RoundResult.payloads` has every mean.
    One object may serve several calls.

    Args:
        like: Tensors with the shapes and dtypes of those to come, on any device, such as `"meta"`.
        codecs: One for each tensor.
        on_host: Has each payload leave its device at once, for a model that would not fit there.
    """

    def __init__(
        self,
        like: Sequence[torch.Tensor],
        codecs: Sequence[Codec],
        pool: PayloadPool | None = None,
        *,
        on_host: bool = False,
    ) -> None:
        self.like = list(like)
        self.plan = BucketPlan.of(codecs, like)
        self.plain: list[torch.Tensor] = []
        """These travel as they are. One is the caller's own, unless it had to be copied."""
        self.payloads: dict[Bucket, list[torch.Tensor]] = {each: [] for each in self.plan.buckets}
        """Those of a dense codec stay on their device until the network asks for them."""
        self.flats: dict[Bucket, torch.Tensor] = {}
        """These are the host's memory for a bucket's payloads."""
        self.not_finite: int | None = None
        """After `finish`, it is the index of a tensor that holds NaN or infinity, if one does."""
        self.fence: Fence | None = None
        """It is None until `finish`."""
        self.count = 0
        self._on_host = on_host
        self._pool = pool or PayloadPool()
        self._buckets = {index: each for each in self.plan.buckets for index in each.sizes}
        self._places: dict[int, torch.Tensor] = {}
        self._checks = FiniteChecks()
        self._downloads: list[tuple[torch.Tensor, torch.Tensor]] = []

    @torch.no_grad()
    def add(self, tensor: torch.Tensor, *, leave_error: bool = False) -> None:
        """Takes the next tensor. One with no lossy codec must not change until the call has ended.

        With `leave_error`, the tensor must be contiguous. It is left with what its codec dropped.
        """
        index, tensor = self.count, tensor.detach()
        like, bucket = self.like[index], self._buckets.get(index)
        dtypes = [like.dtype] if bucket is None else [like.dtype, bucket.bound.dtype]
        if tensor.shape != like.shape or tensor.dtype not in dtypes:
            raise UsageError(f"tensor {index} is not of the shape and dtype that were given for it")
        self.count += 1
        if self.not_finite is not None:
            return
        try:
            if bucket is None:
                self._add_plain(index, tensor)
            else:
                self._encode(bucket, index, tensor, leave_error=leave_error)
        except NotFiniteError:
            self.not_finite = index

    def finish(self) -> None:
        """Waits for the device, to learn whether the values were finite."""
        if self.not_finite is None:
            self.not_finite = self._checks.first_failure()
        copy_across(self._downloads)
        self._downloads, self._places = [], {}
        parts = [*self.plain, *(each for parts in self.payloads.values() for each in parts)]
        self.fence = Fence(parts)

    def _add_plain(self, index: int, tensor: torch.Tensor) -> None:
        self._checks.add(index, tensor)
        if not tensor.is_cpu and (self._on_host or Device.of(tensor.device).is_single_threaded):
            [tensor] = copy_to_host([tensor])
        self.plain.append(tensor if tensor.is_cpu else tensor.resolve_neg().contiguous())

    def _encode(
        self, bucket: Bucket, index: int, tensor: torch.Tensor, *, leave_error: bool
    ) -> None:
        bound, check = bucket.bound, partial(self._checks.add, index)
        is_on_host = tensor.is_cpu or not bound.runs_on(tensor.device)
        place = self._place_of(bucket, index) if is_on_host else None
        payload = bound.encode(tensor, place, check=check, leave_error=leave_error)
        if not is_on_host and self._on_host:
            copy_across([(place := self._place_of(bucket, index), payload)])
        elif not is_on_host and (bucket.is_sparse or Device.of(tensor.device).is_single_threaded):
            self._downloads.append((place := self._place_of(bucket, index), payload))
        self.payloads[bucket].append(payload if place is None else place)

    def _place_of(self, bucket: Bucket, index: int) -> torch.Tensor:
        if bucket not in self.flats:
            self.flats[bucket] = self._pool.take(bucket.nbytes)
            self._places |= bucket.split(self.flats[bucket])
        return self._places[index]
