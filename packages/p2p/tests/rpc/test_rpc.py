import asyncio
import subprocess
import sys
import textwrap
from collections.abc import AsyncIterator
from contextlib import aclosing

import pytest
from google.protobuf.wrappers_pb2 import BytesValue, Int64Value

from peergrad.p2p import (
    BrokenStreamError,
    PeerId,
    RemoteError,
    Service,
    UnsupportedProtocolError,
    rpc,
)
from peergrad.utils import ClosedError, DeadlineError, UsageError


class Calculator(Service, protocol="/test/calculator/1"):
    def __init__(self, factor=2):
        self.factor = factor
        self.started, self.ended = asyncio.Event(), asyncio.Event()

    @rpc
    async def scale(self, request: Int64Value) -> Int64Value:
        return Int64Value(value=self.factor * request.value)

    @rpc
    async def count(self, request: Int64Value) -> AsyncIterator[Int64Value]:
        try:
            for number in range(request.value):
                yield Int64Value(value=number)
        finally:
            self.ended.set()

    @rpc
    async def total(self, requests: AsyncIterator[Int64Value]) -> Int64Value:
        return Int64Value(value=sum([request.value async for request in requests]))

    @rpc
    async def invert(self, requests: AsyncIterator[Int64Value]) -> AsyncIterator[Int64Value]:
        async for request in requests:
            yield Int64Value(value=100 // request.value)

    @rpc
    async def who(self, request: BytesValue) -> BytesValue:
        await asyncio.sleep(0)
        return BytesValue(value=bytes(self.caller))

    @rpc
    async def hang(self, request: Int64Value) -> Int64Value:
        self.started.set()
        try:
            return await asyncio.Future()
        finally:
            self.ended.set()

    async def private(self, request: Int64Value) -> Int64Value:
        return request


async def numbers(*values):
    for value in values:
        yield Int64Value(value=value)


async def served(world, service, **options):
    server, client = await world.pair()
    server.serve(service)
    return server, client, Calculator.stub(client, server.peer_id, **options)


async def test_all_four_shapes(world):
    *_, stub = await served(world, Calculator())
    assert (await stub.scale(Int64Value(value=21))).value == 42
    assert (await stub.scale(request=Int64Value())).value == 0
    assert [reply.value async for reply in stub.count(Int64Value(value=3))] == [0, 1, 2]
    assert [reply async for reply in stub.count(Int64Value())] == []
    assert (await stub.total(numbers(1, 2, 3))).value == 6
    assert (await stub.total(numbers())).value == 0
    assert [reply.value async for reply in stub.invert(numbers(1, 4))] == [100, 25]


async def test_replies_come_while_requests_are_still_being_sent(world):
    *_, stub = await served(world, Calculator())
    answered = asyncio.Queue()

    async def requests():
        yield Int64Value(value=2)
        yield await answered.get()

    seen = []
    async for reply in stub.invert(requests()):
        answered.put_nowait(reply)
        seen.append(reply.value)
    assert seen == [50, 2]


async def test_each_call_knows_its_own_caller(world):
    server = await world.node()
    server.serve(Calculator())
    clients = [await world.node(server.addresses) for _ in range(3)]
    calls = [Calculator.stub(client, server.peer_id).who(BytesValue()) for client in clients]
    callers = [PeerId(reply.value) for reply in await asyncio.gather(*calls)]
    assert callers == [client.peer_id for client in clients]
    with pytest.raises(UsageError, match="only while"):
        _ = Calculator().caller


async def test_a_remote_error_comes_after_the_replies_before_it(world):
    *_, stub = await served(world, Calculator())
    replies = stub.invert(numbers(5, 0, 1))
    assert (await anext(replies)).value == 20
    with pytest.raises(RemoteError, match=r"invert failed on 12D3.*by zero") as caught:
        await anext(replies)
    assert caught.value.kind == "ZeroDivisionError"


async def test_an_error_in_the_callers_iterator_is_the_callers(world):
    async def requests():
        yield Int64Value(value=1)
        raise KeyError("ours")

    *_, stub = await served(world, Calculator())
    with pytest.raises(KeyError, match="ours"):
        await stub.total(requests())


@pytest.mark.parametrize("how", ["cancel", "close client", "stop serving"])
async def test_the_handler_is_cancelled_with_the_call(world, how):
    service = Calculator()
    server, client, stub = await served(world, service, timeout=None)
    call = asyncio.create_task(stub.hang(Int64Value()))
    await service.started.wait()
    if how == "cancel":
        call.cancel()
    else:
        await (client.close() if how == "close client" else server.stop_serving(service))
    errors = {"cancel": asyncio.CancelledError, "close client": ClosedError}
    with pytest.raises(errors.get(how, BrokenStreamError)):
        await call
    await service.ended.wait()


async def test_closing_the_replies_early_ends_the_handler(world):
    service = Calculator()
    *_, stub = await served(world, service, timeout=None)
    async with aclosing(stub.count(Int64Value(value=10**12))) as replies:
        assert (await anext(replies)).value == 0
    await service.ended.wait()


async def test_a_deadline_ends_the_call_on_both_sides(sim):
    service, server = Calculator(), await sim.add_host().start_node()
    server.serve(service)
    client = await sim.add_host().start_node(server.addresses)
    started_at = sim.now
    with pytest.raises(DeadlineError, match="did not finish hang within 30 s"):
        await Calculator.stub(client, server.peer_id, timeout=30).hang(Int64Value())
    await service.ended.wait()
    assert sim.now - started_at == pytest.approx(30, abs=0.01)


async def test_a_deadline_that_passes_between_two_replies_is_still_a_deadline(sim):
    server = await sim.add_host().start_node()
    server.serve(Calculator())
    client = await sim.add_host().start_node(server.addresses)
    replies = Calculator.stub(client, server.peer_id, timeout=1).count(Int64Value(value=5))
    await anext(replies)
    await asyncio.sleep(10)
    with pytest.raises(DeadlineError):
        await anext(replies)


async def test_namespaces_keep_instances_apart(world):
    server, client, _ = await served(world, Calculator(2))
    server.serve(Calculator(3), namespace="three")
    server.serve(Calculator(4), namespace="ünï/code 4")

    async def factor(namespace):
        stub = Calculator.stub(client, server.peer_id, namespace=namespace)
        return (await stub.scale(Int64Value(value=1))).value

    assert [await factor(name) for name in (None, "three", "ünï/code 4")] == [2, 3, 4]
    with pytest.raises(UnsupportedProtocolError, match="five"):
        await factor("five")


async def test_a_subclass_inherits_overrides_and_adds(world):
    class Extended(Calculator):
        async def scale(self, request: Int64Value) -> Int64Value:
            return Int64Value(value=(await super().scale(request)).value + 1)

        @rpc
        async def negate(self, request: Int64Value) -> Int64Value:
            return Int64Value(value=-request.value)

    server, client, base_stub = await served(world, Extended())
    assert (await base_stub.scale(Int64Value(value=5))).value == 11
    assert (await Extended.stub(client, server.peer_id).negate(Int64Value(value=5))).value == -5
    assert (await Extended.stub(client, server.peer_id).total(numbers(7))).value == 7


async def test_only_marked_methods_can_be_called(world):
    class Curious(Calculator):
        private = rpc(Calculator.scale)

    server, client, stub = await served(world, Calculator())
    assert not hasattr(stub, "private")
    with pytest.raises(RemoteError, match="no method 'private'"):
        await Curious.stub(client, server.peer_id).private(Int64Value())


async def test_a_bad_request_is_refused_before_it_is_sent(world):
    *_, stub = await served(world, Calculator())
    with pytest.raises(UsageError, match="needs a Int64Value, not BytesValue"):
        await stub.scale(BytesValue())
    with pytest.raises(UsageError, match="async iterator"):
        await stub.total([Int64Value()])
    await stub.who(BytesValue(value=bytes(4 * 2**20 - 5)))
    with pytest.raises(UsageError, match="limit is 4,194,304"):
        await stub.who(BytesValue(value=bytes(4 * 2**20 - 4)))


async def unannotated(self, request) -> Int64Value: ...
async def no_request(self) -> Int64Value: ...
async def returns_int(self, request: Int64Value) -> int: ...
async def never_yields(self, request: Int64Value) -> AsyncIterator[Int64Value]: ...
def not_async(self, request: Int64Value) -> Int64Value: ...


@pytest.mark.parametrize("method", [unannotated, no_request, returns_int, never_yields, not_async])
def test_a_badly_declared_method_is_named_when_the_class_is_made(method):
    with pytest.raises(UsageError, match=method.__name__):
        type("Bad", (Service,), {"method": rpc(method)}, protocol="/bad/1")


@pytest.mark.large
def test_mypy_checks_calls_through_a_stub(tmp_path):
    pytest.importorskip("mypy")
    program = """
        from collections.abc import AsyncIterator
        from google.protobuf.wrappers_pb2 import Int64Value, StringValue
        from peergrad.p2p import AsyncNode, PeerId, Service, rpc

        class Speller(Service, protocol="/speller/1"):
            @rpc
            async def spell(self, request: Int64Value) -> StringValue:
                return StringValue()

            @rpc
            async def each(self, request: AsyncIterator[Int64Value]) -> AsyncIterator[StringValue]:
                yield StringValue()

        async def use(node: AsyncNode, peer: PeerId, many: AsyncIterator[Int64Value]) -> None:
            stub = Speller.stub(node, peer)
            word: StringValue = await stub.spell(Int64Value())
            words: list[StringValue] = [each async for each in stub.each(many)]
            await stub.spell(StringValue())  # wrong
            number: Int64Value = await stub.spell(Int64Value())  # wrong
            stub.each(Int64Value())  # wrong
            await stub.missing(Int64Value())  # wrong
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    flagged = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    wrong = {at for at, line in enumerate(program.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, output


async def test_a_call_with_no_deadline_says_what_it_waits_for(sim, caplog):
    server = await sim.add_host().start_node()
    server.serve(Calculator())
    client = await sim.add_host().start_node(server.addresses)
    call = asyncio.create_task(
        Calculator.stub(client, server.peer_id, timeout=None).hang(Int64Value())
    )
    await asyncio.sleep(70)
    assert caplog.messages == [f"still waiting for {server.peer_id} to finish hang"] * 2
    call.cancel()


async def test_whatever_the_requests_raise_ends_the_call(sim):
    class Fatal(BaseException):
        pass

    async def requests():
        yield Int64Value()
        raise Fatal

    server = await sim.add_host().start_node()
    server.serve(Calculator())
    client = await sim.add_host().start_node(server.addresses)
    with pytest.raises(Fatal):
        await Calculator.stub(client, server.peer_id, timeout=None).total(requests())
