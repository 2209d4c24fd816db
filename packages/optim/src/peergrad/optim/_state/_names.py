"""Names a model's tensors as they are without DDP and `torch.compile`."""

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel


def named_tensors(model: torch.nn.Module | None) -> dict[str, torch.Tensor]:
    """Returns the very parameters and buffers that the model's `state_dict()` holds."""
    if model is None:
        return {}
    # Only by its owner's type can a wrapper's `module` be told from one of the user's own.
    wrapped = {
        f"{path}.module".removeprefix(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, DistributedDataParallel | DataParallel)
    }

    def plain(name: str) -> str:
        parts = name.split(".")
        return ".".join(
            part
            for count, part in enumerate(parts, start=1)
            if part != "_orig_mod" and ".".join(parts[:count]) not in wrapped
        )

    state = model.state_dict(keep_vars=True)
    return {plain(name): each for name, each in state.items() if isinstance(each, torch.Tensor)}
