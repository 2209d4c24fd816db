"""The launcher restarts a script, passes signals on, and leaves no process behind."""

import signal
from itertools import takewhile
from multiprocessing.shared_memory import SharedMemory

import psutil
import pytest

from peergrad.launcher._restarts import MAX_PAUSE_SECONDS, SOUND_SECONDS, RestartPolicy

# The child outlives its parent, in a session of its own, as a rank of torchrun would.
WITH_A_DAEMON = """
import subprocess
code = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); signal.pause()"
child = subprocess.Popen([sys.executable, "-c", code], start_new_session=True)
print(child.pid)
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.large_after_first
@pytest.mark.parametrize("status", [0, 2])
def test_a_clean_exit_or_a_mistake_in_the_arguments_is_the_end(launch, status):
    launcher = launch(f"print('started'); sys.exit({status})")
    assert (*launcher.communicate(), launcher.returncode) == ("started\n", "", status)


@pytest.mark.large_after_first
@pytest.mark.parametrize(
    ("crash", "status", "cause"),
    [
        ("sys.exit(7)", 7, "ended with status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was ended by signal 9"),
    ],
)
def test_a_crash_is_restarted_up_to_the_limit(launch, crash, status, cause):
    launcher = launch(f"print('started'); {crash}", "--max-restarts", 1)
    output, errors = launcher.communicate()
    assert (output, launcher.returncode) == ("started\n" * 2, status)
    first, last = errors.splitlines()
    assert first.endswith(f"the script {cause}, and starts again in 1 s (restart 1 of 1)")
    assert last.endswith(f"the script {cause}, and is not started again")


def test_pauses_double_to_a_limit_and_start_afresh_after_a_long_run():
    policy = RestartPolicy(11)
    pauses = [policy.pause_after_crash(SOUND_SECONDS - 1) for _ in range(12)]
    assert pauses == [*(2**n for n in range(9)), MAX_PAUSE_SECONDS, MAX_PAUSE_SECONDS, None]
    assert [policy.pause_after_crash(each) for each in (SOUND_SECONDS, 0)] == [1, 2]
    assert RestartPolicy(0).pause_after_crash(SOUND_SECONDS) is None


@pytest.mark.large_after_first
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_reaches_the_script_which_then_is_not_restarted(launch, number):
    launcher = launch(f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])
        print("ready")
        print(int(signal.sigwait([{number}])))
        sys.exit(5)
    """)
    assert launcher.stdout.readline() == "ready\n"
    launcher.send_signal(number)
    assert (launcher.wait(), launcher.stdout.read()) == (5, f"{number}\n")


@pytest.mark.large
def test_only_a_further_ctrl_c_kills_a_script_that_takes_its_time(launch):
    launcher = launch("""
        signal.signal(signal.SIGTERM, lambda *_: print("saving"))
        print("ready")
        while True:
            signal.pause()
    """)
    for line in "ready\n", "saving\n":
        assert launcher.stdout.readline() == line
        launcher.terminate()
    assert "waiting for the script to end; Ctrl-C now kills it" in launcher.stderr.readline()
    launcher.send_signal(signal.SIGINT)
    assert (launcher.wait(), launcher.stdout.read()) == (137, "")


def test_sigterm_still_reaches_a_script_that_has_outlived_another_signal(launch):
    launcher = launch("""
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers := [signal.SIGHUP, signal.SIGTERM])
        print("ready")
        print(signal.sigwait(numbers).name)
        print(signal.sigwait(numbers).name)
    """)
    for line, number in ("ready\n", signal.SIGHUP), ("SIGHUP\n", signal.SIGTERM):
        assert launcher.stdout.readline() == line
        launcher.send_signal(number)
    assert (launcher.wait(), launcher.stdout.read()) == (0, "SIGTERM\n")


def test_a_crash_leaves_no_unmarked_worker_and_no_shared_memory(launch):
    text = """
        import subprocess
        from multiprocessing.shared_memory import SharedMemory
        memory = SharedMemory(create=True, size=16)
        unmarked = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"], env={})
        if not (forked := os.fork()):
            signal.pause()
        print(memory.name, unmarked.pid, forked)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    name, *pids = launch(text, "--max-restarts", 0).communicate()[0].split()
    assert [is_gone(int(pid)) for pid in pids] == [True, True]
    with pytest.raises(FileNotFoundError):
        SharedMemory(name)


@pytest.mark.large
def test_a_signal_ends_the_pause_before_a_restart(launch):
    launcher = launch("sys.exit(1)")
    list(takewhile(lambda line: "in 2 s" not in line, launcher.stderr))
    launcher.terminate()
    assert launcher.wait() == 143


@pytest.mark.large
def test_what_a_crash_leaves_is_gone_before_the_next_start(launch):
    launcher = launch(f"{WITH_A_DAEMON}input(); sys.exit(1)", "--max-restarts", 1)
    first = int(launcher.stdout.readline())
    assert not is_gone(first)
    print(file=launcher.stdin, flush=True)
    second = int(launcher.stdout.readline())
    assert (is_gone(first), is_gone(second)) == (True, False)
    launcher.terminate()
    assert (launcher.wait(), is_gone(second)) == (143, True)


def test_a_launcher_that_is_killed_leaves_nothing_either(launch):
    launcher = launch(f"{WITH_A_DAEMON}signal.pause()")
    launcher.stdout.readline()
    descendants = psutil.Process(launcher.pid).children(recursive=True)
    launcher.kill()
    launcher.stdout.read()  # It ends once all who have inherited it are gone.
    assert len(descendants) == 3
    assert all(each.cmdline() == [] for each in descendants if not is_gone(each.pid))


def test_the_words_after_the_script_are_its_own(launch):
    words = ["--peers", "3", "", "--", "--help", "-m", "a b"]
    assert launch("print(sys.argv[1:])", arguments=words).communicate() == (f"{words}\n", "")
