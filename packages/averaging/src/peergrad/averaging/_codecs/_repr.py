"""A codec's `repr` must hide no setting, since peers tell their codecs apart by it."""

import numpy as np
import torch
import xxhash


def repr_of(instance: object) -> str:
    """Shows slots too, and private attributes as the arguments that they came from."""
    state = object.__getstate__(instance)
    tables = state if isinstance(state, tuple) else (state,)
    attributes = (each for table in tables if table for each in table.items())
    settings = (f"{name.removeprefix('_')}={_in_full(value)}" for name, value in attributes)
    return f"{type(instance).__name__}({', '.join(settings)})"


def _in_full(value: object) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):  # Their own reprs round, and leave values out.
        return f"<values {xxhash.xxh3_64_hexdigest(repr(value.tolist()).encode())}>"
    if isinstance(value, set | frozenset):  # Their order differs from process to process.
        return f"{{{', '.join(sorted(map(_in_full, value)))}}}"
    return repr(value)
