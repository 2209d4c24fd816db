"""Reads what a peer holds, from inside its process."""

import asyncio
import contextvars
import functools
import gc
import logging
import types

from peergrad.dht import AsyncDHT

_SHARED = (
    type,
    types.ModuleType,
    types.CodeType,
    asyncio.AbstractEventLoop,
    contextvars.Context,
    logging.Logger,
    type(functools.lru_cache(id)),  # Ours have bounds, which take weeks to reach.
)


def count_records(dht: AsyncDHT) -> int:
    return sum(len(each.entries) for each in dht._storage.stored_keys())


def count_references(*roots: object) -> int:
    """Counts those that lead from `roots`, short of caches, the simulator and shared things."""
    seen, pending, count = set(map(id, roots)), list(roots), 0
    while pending:
        holder = pending.pop()
        if isinstance(holder, types.FunctionType):  # Its globals are its module's.
            referents = list(holder.__closure__ or ())
        else:
            referents = gc.get_referents(holder)
        count += len(referents)
        for each in referents:
            if id(each) not in seen and not _is_shared(each):
                seen.add(id(each))
                pending.append(each)
    return count


def _is_shared(value: object) -> bool:
    is_globals = type(value) is dict and "__builtins__" in value
    is_simulator = type(value).__module__.startswith("peergrad.p2p.testing")
    return is_globals or is_simulator or issubclass(type(value), _SHARED)
