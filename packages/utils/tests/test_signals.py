import signal

import pytest

from peergrad.utils import until_ctrl_c


@pytest.mark.parametrize("handler", [signal.SIG_IGN, signal.default_int_handler])
def test_ctrl_c_ends_only_the_block_and_the_handler_stays(handler):
    before = signal.signal(signal.SIGINT, handler)
    try:
        with until_ctrl_c():
            signal.raise_signal(signal.SIGINT)
            pytest.fail("the block went on")
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)
