"""A `repr` that hides no setting, since peers tell their codecs apart by it."""

import numpy as np
import torch
import xxhash


def repr_of(instance: object) -> str:
    """Shows private attributes and slots too."""
    state = object.__getstate__(instance)
    tables = state if isinstance(state, tuple) else (state,)
    settings = (
        f"{name}={_in_full(value)}" for table in tables if table for name, value in table.items()
    )
    return f"{type(instance).__name__}({', '.join(settings)})"


def _in_full(value: object) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):  # Their own reprs round, and leave values out.
        return f"<values {xxhash.xxh3_64_hexdigest(repr(value.tolist()).encode())}>"
    if isinstance(value, set | frozenset):  # Their order differs from process to process.
        return f"{{{', '.join(sorted(map(_in_full, value)))}}}"
    return repr(value)
