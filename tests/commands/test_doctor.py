"""`peergrad doctor`, on the simulated network and as a command."""

import re

import pytest

from peergrad.cli import main
from peergrad.dht import DHT, AsyncDHT
from peergrad.doctor._checks import examine
from peergrad.doctor._report import describe
from peergrad.p2p import Address

SECRET = "correct horse battery staple"


async def start_seed(sim, **options):
    return await AsyncDHT(node=await sim.add_host(delay=0.02).start_node(**options)).start()


async def report(host, seeds, **options):
    options |= {"network": host, "runtime": host.runtime}
    return describe(await examine(Address.parse_all(seeds), options), options)


async def test_a_sound_machine_is_told_its_figures_and_to_change_nothing(sim):
    seed, host = await start_seed(sim, secret=SECRET), sim.add_host(delay=0.005, bandwidth=5e6)
    text = await report(host, seed.addresses, secret=SECRET)
    assert re.search(r"Answers in 50\.\d ms, and admits this node\.", text)
    assert f"Peers can reach it directly, at:\n    /ip4/{host.ip}/tcp/" in text
    rates = re.search(r"([\d.]+) Mbit/s up, ([\d.]+) Mbit/s down", text).groups()
    assert list(map(float, rates)) == pytest.approx([40, 40], rel=0.1)
    assert text.endswith("To change\n  Nothing.")


@pytest.mark.parametrize(
    ("seed_options", "options", "finding", "advice"),
    [
        (
            {},
            {},
            "reach it by relay, at:",
            "Training works as it is. To depend on no relay, forward",
        ),
        ({"act_as_relay": False}, {}, "cannot reach it at all", "Let a reachable peer relay"),
        ({}, {"announce": "10.9.9.9:1"}, "by relay", "Nobody could dial the announced address"),
    ],
)
async def test_a_machine_behind_nat_is_told_how_it_is_reached(
    sim, seed_options, options, finding, advice
):
    seed, host = await start_seed(sim, **seed_options), sim.add_host(behind_nat=True, bandwidth=1e5)
    text = await report(host, seed.addresses, admission="open", **options)
    for part in finding, advice, "The link is slow", "use a secret", "see it at 100.64.":
        assert part in text


async def test_each_seed_gets_its_own_verdict(sim):
    seeds = [await start_seed(sim, secret=each) for each in (SECRET + "!", None)]
    seeds.append(await sim.add_host().start_node(secret=SECRET))
    addresses = [*(seed.addresses[0] for seed in seeds), f"{sim.add_host().ip}:1", "10.9.9.9:1"]
    text = await report(sim.add_host(), addresses, secret=SECRET)
    verdicts = [
        "Answers, but does not admit this node:\n      that peer refused this node: the secret is",
        "Answers, but is not admitted by this node:\n      this node does not admit that peer",
        "admits this node, but runs no peergrad DHT.",
        "Cannot be reached:\n      connection refused; nothing is listening there",
        "Cannot be reached:\n      no answer within 5 s",
        "It cannot join: no seed lets it in.",
        "Use the swarm's secret",
        "A seed and this node differ in whom they admit",
        "its firewall or router lets that TCP port in",
    ]
    places = [text.index(each) for each in verdicts]
    assert places == sorted(places)


def test_the_command_exits_by_its_verdict_and_keeps_the_secret(capsys, monkeypatch):
    with DHT(secret=SECRET) as seed:
        assert main(["doctor", str(seed.addresses[0])]) == 1
        output, errors = capsys.readouterr()
        assert "the secret is missing" in output
        assert errors == "peergrad doctor: this machine cannot join the swarm\n"
        monkeypatch.setenv("PEERGRAD_SECRET", SECRET)
        assert main(["doctor", str(seed.addresses[0])]) == 0
        output, errors = capsys.readouterr()
        assert "This covers only this machine" in output
        assert (SECRET in output, errors) == (False, "")


@pytest.mark.parametrize(("address", "message"), [("nonsense", "bad address"), (" ", "give the")])
def test_a_bad_address_gives_one_line(capsys, address, message):
    assert main(["doctor", address]) == 2
    assert re.fullmatch(f"peergrad doctor: {message}.*\n", capsys.readouterr().err)
