"""What the peergrad packages share, free of frameworks and of the network."""

from peergrad.utils import goodput
from peergrad.utils._arguments import (
    require_int,
    require_name,
    require_number,
    require_plain_function,
)
from peergrad.utils._commands import run_command
from peergrad.utils._errors import (
    ClosedError,
    DeadlineError,
    MismatchError,
    NetworkError,
    PeerError,
    PeergradError,
    ProtocolError,
    UsageError,
)
from peergrad.utils._expiring import ExpiringStore
from peergrad.utils._files import read_text_file
from peergrad.utils._off_loop import enter_off_loop
from peergrad.utils._performance import PerformanceEMA
from peergrad.utils._resource import AsyncResource
from peergrad.utils._runtime import Clock, Offload, Runtime
from peergrad.utils._serialization import deserialize, serialize
from peergrad.utils._tasks import TaskOwner, deadline
from peergrad.utils._trees import map_leaves
from peergrad.utils._waiting import wait_interruptibly

__all__ = [
    "AsyncResource",
    "Clock",
    "ClosedError",
    "DeadlineError",
    "ExpiringStore",
    "MismatchError",
    "NetworkError",
    "Offload",
    "PeerError",
    "PeergradError",
    "PerformanceEMA",
    "ProtocolError",
    "Runtime",
    "TaskOwner",
    "UsageError",
    "deadline",
    "deserialize",
    "enter_off_loop",
    "goodput",
    "map_leaves",
    "read_text_file",
    "require_int",
    "require_name",
    "require_number",
    "require_plain_function",
    "run_command",
    "serialize",
    "wait_interruptibly",
]
