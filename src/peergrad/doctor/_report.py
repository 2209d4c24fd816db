"""This module puts the findings into plain words, and says what to change."""

import textwrap
from collections.abc import Iterator

from peergrad.doctor._checks import Findings, JoinedNode, SeedAnswer, SeedFailure
from peergrad.p2p import (
    AdmissionError,
    Bandwidth,
    IdentityInUseError,
    NodeOptions,
    Reachability,
    RefusedError,
)

# Below this, a round of a model with 25M parameters takes a minute or more.
SLOW_MEGABITS = 20

_REACHABILITY = {
    Reachability.DIRECT: "Peers can reach it directly, at:",
    Reachability.RELAYED: "Peers cannot dial it, and reach it by relay, at:",
    Reachability.UNREACHABLE: "Peers cannot reach it at all, directly or by relay.",
    Reachability.UNKNOWN: "No peer has said whether it can be reached.",
}
_FORWARD = (
    "forward a TCP port to it, or open one in its firewall, and pass --listen 0.0.0.0:PORT "
    "--announce PUBLIC_HOST:PORT (`listen=` and `announce=` in Python)"
)


def describe(findings: Findings, options: NodeOptions) -> str:
    seeds = [line for seed in findings.seeds for line in _about_seed(seed)]
    advice = [f"- {each}" for each in dict.fromkeys(_advice(findings, options))] or ["Nothing."]
    sections = {"Seeds": seeds, "This machine": list(_about_us(findings)), "To change": advice}
    return "\n\n".join(
        title + "\n" + textwrap.indent("\n".join(lines), "  ") for title, lines in sections.items()
    )


def _about_seed(seed: SeedAnswer | SeedFailure) -> Iterator[str]:
    yield from map(str, seed.addresses)
    if isinstance(seed, SeedAnswer):
        remark = "." if seed.runs_dht else ", but runs no peergrad DHT."
        yield f"  Answers in {1000 * seed.round_trip:.1f} ms, and admits this node{remark}"
        return
    if isinstance(seed.error, RefusedError):
        yield "  Answers, but does not admit this node:"
    elif isinstance(seed.error, AdmissionError):
        yield "  Answers, but is not admitted by this node:"
    else:
        yield "  Cannot be reached:"
    # An error from a dial has a heading, and then a line for each address.
    heading, *lines = str(seed.error).splitlines()
    reasons = [line.partition(": ")[2] for line in lines] or [heading]
    yield from (f"    {reason}" for reason in dict.fromkeys(reasons))


def _about_us(findings: Findings) -> Iterator[str]:
    seen = [each.sees_us_at for each in findings.seeds if isinstance(each, SeedAnswer)]
    if hosts := dict.fromkeys(each.host for each in seen if each and not each.relay):
        yield f"The seeds see it at {', '.join(hosts)}."
    if (joined := findings.joined) is None:
        yield f"It cannot join: {findings.join_error or 'no seed lets it in'}."
        return
    yield _REACHABILITY[joined.reachability]
    if joined.is_reachable:
        yield from (f"  {address.with_peer(None)}" for address in joined.addresses)
    if isinstance(joined.bandwidth, Bandwidth):
        up, down = _megabits(joined.bandwidth.up), _megabits(joined.bandwidth.down)
        yield f"Bandwidth to the nearest seed: {up:,.1f} Mbit/s up, {down:,.1f} Mbit/s down."
    else:
        yield f"The bandwidth could not be measured: {joined.bandwidth}."


def _advice(findings: Findings, options: NodeOptions) -> Iterator[str]:
    for seed in findings.seeds:
        if isinstance(seed, SeedFailure):
            yield _advice_on_failure(seed)
        elif not seed.runs_dht:
            yield "Give the address of a seed or a trainer. A stock relay goes in --relays."
    if findings.joined is not None:
        yield from _advice_on_joined(findings.joined, options)


def _advice_on_failure(seed: SeedFailure) -> str:
    if isinstance(seed.error, IdentityInUseError):
        return "Stop the node that uses this key, or check with another --identity."
    if isinstance(seed.error, RefusedError):
        return "Use the swarm's secret (--secret-file), or your token (--token-file, --identity)."
    if isinstance(seed.error, AdmissionError):
        return (
            "A seed and this node differ in whom they admit. Give both the same secret, tokens "
            "from one organiser, or --open."
        )
    if seed.addresses[0].is_loopback:
        return "A loopback address works only on the seed's own machine, while the seed runs."
    return (
        "For a seed that cannot be reached, check its address, that it runs with --listen "
        "0.0.0.0:PORT, and that its firewall or router lets that TCP port in."
    )


def _advice_on_joined(joined: JoinedNode, options: NodeOptions) -> Iterator[str]:
    is_local = all(address.is_loopback for address in joined.addresses)
    if joined.reachability == Reachability.DIRECT:
        if is_local:
            yield "This covers only this machine. To check the network, run it on another one."
    elif options.get("announce"):
        yield "Nobody could dial the announced address. Check that it leads to the --listen port."
    elif joined.reachability == Reachability.RELAYED:
        yield f"Training works as it is. To depend on no relay, {_FORWARD}."
    else:
        yield f"Let a reachable peer relay, name a relay with --relays, or {_FORWARD}."
    is_asked = options.get("port_mapping") or options.get("announce")
    if joined.reachability != Reachability.DIRECT and not is_asked:
        yield "At home, try --port-mapping (`port_mapping=True`), so that the router opens a port."
    if options.get("admission") == "open":
        yield "Anyone who can reach a peer can join this swarm. If it is not public, use a secret."
    bandwidth = joined.bandwidth
    if (
        isinstance(bandwidth, Bandwidth)
        and _megabits(min(bandwidth.up, bandwidth.down)) < SLOW_MEGABITS
    ):
        yield 'The link is slow. Use DiLoCo with a codec such as "int4", and `overlap=True`.'


def _megabits(bytes_per_second: float) -> float:
    return bytes_per_second * 8 / 1e6
