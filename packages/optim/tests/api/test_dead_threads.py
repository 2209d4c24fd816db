"""A call that no thread could ever answer raises at once."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from peergrad.optim import Helper, ProgressTracker
from peergrad.optim._step._machine import StepMachine
from peergrad.utils import InternalError, UsageError


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_in_a_forked_child_every_call_raises_and_closing_harms_nobody(learner, wrap):
    alone = learner()
    alone.train(opt := wrap(alone), 1)
    helper = wrap(learner(), wrapper=Helper, run_id="other")
    tracker = ProgressTracker(wrap.connect(), "run", target_samples=1)
    calls = [opt.step, opt.status, opt.state_dict, opt.agreed_weights, opt.publish]
    calls += [lambda: opt.global_step, lambda: opt.last_round]
    calls += [helper.step, helper.status, helper.state_dict, helper.publish]
    calls += [
        tracker.status,
        tracker.download_checkpoint,
        lambda: tracker.report(step=0, samples=0),
    ]

    def in_child():
        for call in calls:
            with pytest.raises(UsageError, match="forked process"):
                call()
        for each in opt, helper, tracker:
            each.close()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0
    alone.train(opt, 2)


def test_a_fault_on_the_nodes_thread_reaches_the_waiting_call_and_later_ones(
    learner, wrap, monkeypatch, caplog
):
    def fail(*_):
        raise ZeroDivisionError

    alone = learner()
    opt = wrap(alone, min_peers=2)
    monkeypatch.setattr(StepMachine, "_note_pace", fail)
    with ThreadPoolExecutor(1) as pool, pytest.raises(InternalError, match="ZeroDivisionError"):
        pool.submit(alone.train, opt, 1).result()
    with pytest.raises(InternalError, match="ZeroDivisionError"):
        opt.status()
    assert opt.state_dict()["history"]["step"] == 0
    caplog.clear()
