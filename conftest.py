"""Runs `async def` tests: on virtual time if they take `sim`, and on a real loop otherwise."""

import asyncio
import gc
import inspect
import logging
import multiprocessing
import signal
import sys
from contextlib import nullcontext

import pytest
import pytest_timeout
from hypothesis import settings

from peergrad.p2p import AsyncNode, UnreachableError
from peergrad.p2p.testing import Simulation

# A shell ignores Ctrl-C in its background jobs, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--seeds", default="0:200", help="the seeds of the fault simulation, FROM:TO")
    parser.addoption("--episodes", default=1, type=int, help="how often faults strike in each")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("seeds"):
        later = [pytest.param(seed, marks=pytest.mark.large) for seed in range(1, *marker.args)]
        metafunc.parametrize("sim", [0, *later], indirect=True)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("torch_from"):
        pytest.importorskip("torch", minversion=marker.args[0])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    has_quick_case = set()
    for item in items:
        if item.get_closest_marker("large_after_first") and not item.get_closest_marker("large"):
            if item.function in has_quick_case:
                item.add_marker(pytest.mark.large)
            has_quick_case.add(item.function)


@pytest.hookimpl(trylast=True)
def pytest_exception_interact(node):
    """pytest-timeout stops its timer at a failure, though a stuck thread may hang the teardown."""
    limit = pytest_timeout.get_env_settings(node.config)
    if limit.timeout and isinstance(node, pytest.Item):
        node.config.hook.pytest_timeout_set_timer(item=node, settings=limit)


def pytest_collection_finish():
    """Keeps the garbage collector from scanning the modules, and open connections so often."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture
def sim(request):
    return Simulation(seed=getattr(request, "param", 0))


@pytest.fixture
def device(request):
    """An accelerator, on a stream that is not the default one, so that a missing fence shows."""
    import torch

    from peergrad.averaging import Device
    from tools.devices import choose_device

    # The stand-in changes torch for good, so these tests have a process to themselves.
    is_alone = all(each.get_closest_marker("devices") for each in request.session.items)
    assert is_alone, "select the device tests alone, with -m devices"
    ours = Device.of(choose_device())
    with ours.using(type(ours.stream)(ours.place)) if ours.has_streams else nullcontext():
        yield ours.place
        torch.accelerator.synchronize()


@pytest.fixture
def standin(device):
    """For tests of what only the stand-in can be made to do, or can count."""
    from tools.devices import standin

    if device.type != standin.NAME:
        pytest.skip("it needs the stand-in; set PEERGRAD_STANDIN=1")
    gc.collect()
    with standin.having():
        yield standin
    standin.Memory.limit = None


@pytest.fixture(autouse=True)
def _no_logged_errors(request, caplog):
    """A background task that fails can only log, so a logged error fails the test."""
    yield
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    if errors and not request.node.get_closest_marker("logs_errors"):
        pytest.fail("\n".join(logging.Formatter().format(record) for record in errors))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    try:
        return (yield)
    finally:
        gc.collect(1)  # A failed task that nobody awaited logs only when it is collected.


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    given = pyfuncitem.funcargs
    names = inspect.signature(pyfuncitem.obj).parameters
    test = pyfuncitem.obj(**{name: given[name] for name in names})
    runner = given.get("world") or given.get("sim") or asyncio
    runner.run(test)
    return True


@pytest.fixture
def unforked_workers():
    """For peers on threads. A forked loader worker would inherit the locks that another holds."""
    usual = multiprocessing.get_start_method()
    if usual == "fork":
        slow_imports = {"torch._dynamo", "transformers.trainer", "peergrad.optim", "pytest"}
        multiprocessing.set_forkserver_preload(sorted(slow_imports & sys.modules.keys()))
        multiprocessing.set_start_method("forkserver", force=True)
    yield
    multiprocessing.set_start_method(usual, force=True)


@pytest.fixture
def no_detours(monkeypatch):
    """Peers that a test parts stay apart, as they do if no peer between them acts as a relay."""

    async def refuse(node, peer_id):
        raise UnreachableError("no peer relays")

    monkeypatch.setattr(AsyncNode, "connect_by_detour", refuse)
