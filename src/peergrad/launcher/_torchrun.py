"""Runs torchrun, but ends as its first failed rank did, where torchrun would always end with 1."""

import signal
import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main

from peergrad.launcher._supervisor import SIGNAL_STATUS

if __name__ == "__main__":
    try:
        main()
    except ChildFailedError as error:
        code = error.get_first_failure()[1].exitcode
        sys.exit(code if code > 0 else SIGNAL_STATUS - code)
    except SignalException as error:
        sys.exit(SIGNAL_STATUS + error.sigval)
    except KeyboardInterrupt:
        sys.exit(SIGNAL_STATUS + signal.SIGINT)
