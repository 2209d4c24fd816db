"""Checks the options of one peer, which the others of its run need not share."""

from dataclasses import dataclass, field

from peergrad.optim._arguments import require_run_id
from peergrad.optim._step._limits import StepLimits
from peergrad.utils import require_name


@dataclass(frozen=True, kw_only=True)
class MemberOptions:
    """These say which run a peer joins, and in what role. `Optimizer` describes them."""

    run_id: str
    name: str | None = None
    min_peers: int = 1
    is_helper: bool = False
    begins_run: bool = True
    verbose: bool = False
    checkpoint_dir: object = None
    limits: StepLimits = field(default_factory=StepLimits)

    def __post_init__(self) -> None:
        require_run_id(self.run_id)
        if self.name is not None:
            require_name("name", self.name)
