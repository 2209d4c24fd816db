"""Holds what the peergrad packages share, free of frameworks and of the network."""

from peergrad.utils import goodput
from peergrad.utils._arguments import (
    require_flag,
    require_int,
    require_name,
    require_number,
    require_plain_function,
)
from peergrad.utils._commands import run_command
from peergrad.utils._concurrency import (
    AcyclicTaskGroup,
    ChangeNotifier,
    drop_tracebacks,
    outlast_cancellation,
    race,
    wait_at_most,
)
from peergrad.utils._errors import (
    ClosedError,
    DeadlineError,
    InternalError,
    MismatchError,
    NetworkError,
    PeerError,
    PeergradError,
    ProtocolError,
    UsageError,
    describe_os_error,
)
from peergrad.utils._expiring import ExpiringStore
from peergrad.utils._files import create_private_file, file_kind, flush_to_disk, read_text_file
from peergrad.utils._off_loop import enter_off_loop
from peergrad.utils._ownership import ProcessOwner, ThreadOwner
from peergrad.utils._performance import PerformanceEMA
from peergrad.utils._redaction import MIN_SECRET_BYTES, looks_like_path, redact
from peergrad.utils._resource import AsyncResource
from peergrad.utils._runtime import Clock, Offload, Runtime
from peergrad.utils._serialization import deserialize, serialize
from peergrad.utils._signals import deferring_signals, until_ctrl_c
from peergrad.utils._tasks import TaskOwner, deadline, wait_for_cancelled
from peergrad.utils._trees import map_leaves
from peergrad.utils._waiting import WaitNotice, wait_interruptibly

__all__ = [
    "MIN_SECRET_BYTES",
    "AcyclicTaskGroup",
    "AsyncResource",
    "ChangeNotifier",
    "Clock",
    "ClosedError",
    "DeadlineError",
    "ExpiringStore",
    "InternalError",
    "MismatchError",
    "NetworkError",
    "Offload",
    "PeerError",
    "PeergradError",
    "PerformanceEMA",
    "ProcessOwner",
    "ProtocolError",
    "Runtime",
    "TaskOwner",
    "ThreadOwner",
    "UsageError",
    "WaitNotice",
    "create_private_file",
    "deadline",
    "deferring_signals",
    "describe_os_error",
    "deserialize",
    "drop_tracebacks",
    "enter_off_loop",
    "file_kind",
    "flush_to_disk",
    "goodput",
    "looks_like_path",
    "map_leaves",
    "outlast_cancellation",
    "race",
    "read_text_file",
    "redact",
    "require_flag",
    "require_int",
    "require_name",
    "require_number",
    "require_plain_function",
    "run_command",
    "serialize",
    "until_ctrl_c",
    "wait_at_most",
    "wait_for_cancelled",
    "wait_interruptibly",
]
