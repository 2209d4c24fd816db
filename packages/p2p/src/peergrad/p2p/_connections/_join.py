"""Reaches the initial peers. One live seed among dead or silent ones is enough."""

import asyncio
from collections.abc import Sequence

from peergrad.p2p._base._address import Address
from peergrad.p2p._base._errors import AdmissionError, IdentityInUseError
from peergrad.p2p._connections._dialler import DialError, Dialler
from peergrad.p2p._connections._limits import ConnectionLimits
from peergrad.p2p._security._upgrade import OwnAddressError
from peergrad.utils import DeadlineError, PeerError, TaskOwner, wait_at_most


async def join(
    dialler: Dialler, seeds: Sequence[Address], tasks: TaskOwner, limits: ConnectionLimits
) -> tuple[Address, ...]:
    """Returns once one seed is connected. Dials to the others finish in `tasks`.

    The result is `seeds` without this node's own addresses, which a list that all peers share has.
    """
    failures: dict[Address, Exception] = {
        seed: DeadlineError(f"no handshake within {limits.join_seconds:g} s") for seed in seeds
    }
    joined = is_key_in_use = False

    async def reach(addresses: list[Address]) -> None:
        nonlocal joined, is_key_in_use
        while not joined:
            try:
                await dialler.dial(addresses)
                joined = True
            except DialError as error:
                failures.update(error.failures)
                if error.first(OwnAddressError):
                    for address in addresses:
                        del failures[address]
                    return
                if refusal := error.first(AdmissionError):
                    is_key_in_use |= isinstance(refusal, IdentityInUseError)
                    failures.update(dict.fromkeys(set(addresses) - error.failures.keys(), refusal))
                    return
                if all(isinstance(each, PeerError) for each in error.failures.values()):
                    return  # The wrong thing answers there, and waiting will not change that.
                await asyncio.sleep(limits.join_retry_seconds)

    async def wait_for_outcome(pending: set[asyncio.Task[None]]) -> None:
        while pending and not joined and not is_key_in_use:
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    pending = {tasks.spawn(reach(group)) for group in Address.group_by_peer(seeds)}
    await wait_at_most(limits.join_seconds, wait_for_outcome(pending))
    if is_key_in_use or (failures and not joined):
        raise DialError("cannot join through any of the initial peers:", failures).for_users()
    return tuple(seed for seed in seeds if seed in failures)
