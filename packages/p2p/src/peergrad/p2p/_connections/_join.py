"""Reaching the initial peers. One live seed among dead or silent ones is enough."""

import asyncio
import contextlib
from collections.abc import Sequence

from peergrad.p2p._base._address import Address
from peergrad.p2p._base._errors import AdmissionError, IdentityInUseError
from peergrad.p2p._connections._dial import DialError
from peergrad.p2p._connections._dialler import Dialler
from peergrad.p2p._security._upgrade import OwnAddressError
from peergrad.utils import DeadlineError, PeerError, TaskOwner

# Long enough for a seed that is started in the same breath.
JOIN_SECONDS = 10.0
RETRY_SECONDS = 0.25


async def join(dialler: Dialler, seeds: Sequence[Address], tasks: TaskOwner) -> tuple[Address, ...]:
    """Returns once one seed is connected. Dials to the others finish in `tasks`.

    The result is `seeds` without this node's own addresses, which a list that all peers share has.
    """
    failures: dict[Address, Exception] = {
        seed: DeadlineError(f"no handshake within {JOIN_SECONDS:g} s") for seed in seeds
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
                await asyncio.sleep(RETRY_SECONDS)

    pending = {tasks.spawn(reach(group)) for group in Address.group_by_peer(seeds)}
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(JOIN_SECONDS):
            while pending and not joined and not is_key_in_use:
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    if is_key_in_use or (failures and not joined):
        raise DialError("cannot join through any of the initial peers:", failures).for_users()
    return tuple(seed for seed in seeds if seed in failures)
