"""The DHT alone: workers report their progress, and the records outlast the first node.

    python examples/dht.py

It needs only peergrad-dht. All nodes run in this process, on loopback.
"""

from peergrad.dht import DHT


def main() -> None:
    with DHT() as seed, DHT(seed.addresses) as organiser, DHT(seed.addresses) as worker:
        # An owned record is signed, and no other peer can replace it.
        organiser.store("config", {"layers": 12}, ttl=600, owned=True)
        print("the worker can replace the config:", worker.store("config", {"layers": 1}))

        # Subkeys let many peers write under one key. Each expires unless it is stored again.
        for dht, samples in (organiser, 100), (worker, 250):
            dht.store("samples", samples, subkey=bytes(dht.peer_id), ttl=60, owned=True)

        seed.close()
        with DHT(worker.addresses) as newcomer:  # Any peer will do as the way in.
            config = newcomer.get("config", owner=organiser.peer_id)
            print("config:", config and config.value)
            reports = newcomer.get_subkeys("samples").values()
            print("samples:", sorted(report.value for report in reports))

            worker.withdraw("samples", subkey=bytes(worker.peer_id))
            reports = newcomer.get_subkeys("samples").values()
            print("after the worker withdrew:", [report.value for report in reports])


if __name__ == "__main__":
    main()
