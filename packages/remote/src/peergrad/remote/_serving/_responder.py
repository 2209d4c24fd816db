"""Takes a request from its header to its reply, by way of the executor."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

from peergrad.averaging import CodecChoice, EncodedTree, as_codec
from peergrad.remote._execution._batching import describe_batch
from peergrad.remote._execution._executor import Account, BusyError, Executor, ExecutorLimits
from peergrad.remote._execution._served_module import AUTOCAST_DTYPES, Job, ServedModule
from peergrad.remote._protocol._exchange import Answer, Inbound
from peergrad.remote._serving._kept_passes import KeptPasses
from peergrad.remote._serving._options import ServerSettings
from peergrad.remote._wire_pb2 import Reply
from peergrad.utils import Clock, Offload, ProtocolError, UsageError

ID_BYTES = 16


class Responder:
    """It belongs to the node's loop."""

    def __init__(
        self,
        modules: Mapping[str, ServedModule],
        settings: ServerSettings,
        offload: Offload,
        clock: Clock,
    ) -> None:
        self._modules, self._settings = modules, settings
        limits = ExecutorLimits(
            max_bytes=settings.max_bytes, max_batch_rows=settings.max_batch_size
        )
        self.executor = Executor(_run_batch, offload, clock, limits)
        self.kept = KeptPasses(settings.max_kept_bytes, clock)

    async def answer(self, inbound: Inbound) -> None:
        if not inbound.request.HasField("call"):
            await self._send(inbound, Answer(Reply()))
            return
        try:
            module, codec = self._accept(inbound)
            with self.executor.admit(inbound.caller, inbound.nbytes) as account:
                trees = await inbound.receive_trees(codec)
                answer = await self._work(inbound, account, module, codec, trees)
                with self.executor.replying(account, sum(each.nbytes for each in answer.trees)):
                    await self._send(inbound, answer)
        except BusyError as error:
            await self._send(inbound, Answer(Reply(outcome=Reply.BUSY, text=str(error))))
        except ProtocolError as error:
            await self._send(inbound, Answer(Reply(outcome=Reply.REFUSED, text=str(error))))

    def _accept(self, inbound: Inbound) -> tuple[ServedModule, CodecChoice]:
        request, limit = inbound.request, self._settings.max_bytes
        call = request.call
        if len(call.id) != ID_BYTES or len(request.backward_id) not in (0, ID_BYTES):
            raise ProtocolError("the request has a malformed id")
        if call.autocast not in AUTOCAST_DTYPES:
            raise ProtocolError(f"it cannot autocast to {call.autocast!r:.80}")
        if (module := self._modules.get(call.name)) is None:
            raise ProtocolError(f"it serves no {call.name!r:.80}")
        if inbound.nbytes > limit:
            raise ProtocolError(
                f"the request takes {inbound.nbytes:,} bytes, and its max_bytes is {limit:,}"
            )
        with suppress(UsageError):
            return module, self._settings.codecs.get(call.codec) or as_codec(call.codec)
        raise ProtocolError(f"it lacks the codec {call.codec!r:.200}; give it that in `codecs`")

    async def _work(
        self,
        inbound: Inbound,
        account: Account,
        module: ServedModule,
        codec: CodecChoice,
        trees: Sequence[EncodedTree],
    ) -> Answer:
        request, key = inbound.request, (inbound.caller, inbound.request.call.id)
        if len(trees) not in ((1, 2) if request.backward_id else (1,)):
            raise ProtocolError(f"the request has {len(trees)} trees of tensors")
        job = Job(module=module, request=request, codec=codec, inputs=trees[-1])
        if request.backward_id:
            job.gradients = trees[0]
            if kept := self.kept.take(key):
                job.inputs, job.graph, _ = kept
            elif len(trees) == 1:
                return Answer(Reply(outcome=Reply.NEEDS_INPUTS))
            del kept
        answer = await self._execute(account, job)
        if answer.reply.kind == "OutOfMemoryError" and self.kept.nbytes:
            self.kept.clear()
            answer = await self._execute(account, job)
        if answer.reply.differentiable:
            self.kept.add(key, job.inputs, job.graph)
        job.graph = None
        return answer

    async def _execute(self, account: Account, job: Job) -> Answer:
        job.key, job.rows = _batch_of(job)
        answer, waited = await self.executor.submit(account, job, key=job.key, rows=job.rows)
        answer.reply.waited = waited
        return answer

    async def _send(self, inbound: Inbound, answer: Answer) -> None:
        answer.reply.load = self.executor.load
        await inbound.send(answer)


def _run_batch(jobs: Sequence[Job]) -> list[Answer]:
    return jobs[0].module.run(jobs)


def _batch_of(job: Job) -> tuple[Hashable | None, int]:
    """Returns the key of the jobs that it may be joined with, and its rows."""
    dim, call = job.module.batch_dim, job.request.call
    trees = [job.inputs, job.gradients] if job.gradients else [job.inputs]
    if dim is None or (batch := describe_batch(trees, dim)) is None:
        return None, 1
    layout, rows = batch
    mode = call.training, call.autocast, call.expects_backward, *call.differentiable
    return (call.name, mode, layout), rows
