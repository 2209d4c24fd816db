"""Network namespaces form a small internet, with slow links, delay, loss, NAT and partitions.

It has no way out, and needs root, iproute2 and nftables. Site n has its public addresses in
10.n.0.0/16 and fd00:n::/32, and those behind its NAT in 192.168.n.0/24. Packets for any other
address vanish without an answer.
"""

import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, Self, TypeAlias

from tools.netns.namespaces import Namespace, create_namespace
from tools.worker import Worker

Nat: TypeAlias = Literal["preserving", "randomising"]

_ROUTER_IP = "10.0.0.1"
_DELAY_LINE = "tools.netns.delay_line"
_MASQUERADE = {"preserving": "masquerade", "randomising": "masquerade fully-random"}
# A SYN that is dropped leaves no mapping and gets no reset, so TCP's simultaneous open can work.
_NAT_RULES = """table ip home {
    chain postrouting { type nat hook postrouting priority srcnat; oifname eth0 %s; };
    chain unsolicited {
        ct status dnat accept; ct state invalid drop; iifname eth0 ct state new drop;
    };
    chain input { type filter hook input priority filter; jump unsolicited; };
    chain forward { type filter hook forward priority filter; jump unsolicited; };
}"""
_UPNP_RULES = """table inet filter {
    chain miniupnpd {}; chain prerouting_miniupnpd {}; chain postrouting_miniupnpd {};
    chain prerouting { type nat hook prerouting priority dstnat; jump prerouting_miniupnpd; };
}"""
# miniupnpd forwards nothing for a private address, so it claims one that nobody here can reach.
_UPNP_SETTINGS = """ext_ifname=eth0
ext_ip=11.0.0.1
listening_ip=lan
secure_mode=yes
uuid=00000000-0000-4000-8000-000000000000
allow 1024-65535 192.168.0.0/16 1024-65535
"""
_LOSS_RULES = """table inet loss {
    chain prerouting {
        type filter hook prerouting priority raw;
        iifname eth0 meta l4proto tcp numgen random mod 1000000 < %d drop;
    };
}"""


class Site:
    """A site is one link to the router. At its far end, the `edge`, is either a host or a NAT."""

    def __init__(self, number: int, router: Namespace, stack: ExitStack) -> None:
        self.number = number
        self._router = router
        self._stack = stack
        self.edge = create_namespace(stack)
        self.has_nat = False
        self._port = port = f"site{number}"
        self._lease = 0
        self._lan_hosts = 0
        self._router.run(f"ip link add {port} type veth peer name eth0 netns {self.edge.pid}")
        # Detecting duplicate addresses would hold IPv6 up for a second or two.
        self._router.configure(
            f"ip link set {port} addrgenmode none",
            f"ip link set {port} up",
            f"ip address add fe80::1/64 dev {port} nodad",
        )
        self.edge.configure("sysctl -w net.ipv6.conf.eth0.accept_dad=0", "ip link set eth0 up")
        self._change_addresses("add")

    @property
    def ip(self) -> str:
        return f"10.{self.number}.{self._lease}.2"

    @property
    def ipv6(self) -> str:
        return f"fd00:{self.number}:{self._lease + 1}::2"

    def renumber(self) -> None:
        # An interface that loses its last address loses its routes too, so the new one comes first.
        old = self.ip, self.ipv6
        self._lease += 1
        self._change_addresses("add")
        self._change_addresses("delete", old)

    def limit(self, megabits: float, queue_seconds: float) -> None:
        burst = max(2**15, round(megabits * 1e6 / 8 * 0.002))  # Timers may be 2 ms late.
        tbf = f"root tbf rate {megabits}mbit burst {burst} latency {queue_seconds}s"
        self._router.run(f"tc qdisc add dev {self._port} {tbf}")
        self.edge.run(f"tc qdisc add dev eth0 {tbf}")

    def lose(self, part: float) -> None:
        """Drops that part of the packets that come in, each by itself and not as a large one."""
        self._router.run(f"ip link set {self._port} gso_max_segs 1")
        self.edge.run(["nft", _LOSS_RULES % round(part * 1e6)])

    def route_out(self, route_options: str) -> None:
        self.edge.configure(
            f"ip route add default via {_ROUTER_IP} dev eth0 onlink {route_options}",
            f"ip -6 route add default via fe80::1 dev eth0 {route_options}",
        )

    def start_nat(self, nat: Nat) -> None:
        self.has_nat = True
        self.route_out("")
        self.edge.run(["nft", _NAT_RULES % _MASQUERADE[nat]])
        self.edge.configure(
            "sysctl -w net.ipv4.ip_forward=1",
            "ip link add lan type bridge",
            f"ip address add 192.168.{self.number}.1/24 dev lan",
            "ip link set lan up",
        )

    def start_upnp(self, folder: Path) -> None:
        """Runs miniupnpd on the NAT, and returns once it answers."""
        self.edge.run(["nft", _UPNP_RULES])
        (settings := folder / "miniupnpd.conf").write_text(_UPNP_SETTINGS)
        command = ["miniupnpd", "-d", "-f", str(settings), "-P", str(folder / "miniupnpd.pid")]
        # It logs to stderr, and says there when it listens.
        ready = "grep -m 1 -q 'HTTP listening' && echo '{\"ready\": true}'; cat >/dev/null"
        script = ["sh", "-c", f'"$@" 2>&1 | ({ready})', "sh", *command]
        self._stack.enter_context(Worker(self.edge.command(script))).expect("ready")

    def forwarded_ports(self) -> list[int]:
        rules = self.edge.run("nft list chain inet filter prerouting_miniupnpd")
        return sorted(map(int, re.findall(r"dport (\d+)", rules)))

    def join_lan(self, host: Namespace, route_options: str) -> str:
        """Returns the host's address there."""
        self._lan_hosts += 1
        port, ip = f"lan{self._lan_hosts}", f"192.168.{self.number}.{self._lan_hosts + 1}"
        self.edge.configure(
            f"ip link add {port} type veth peer name eth0 netns {host.pid}",
            f"ip link set {port} master lan up",
        )
        host.configure(
            f"ip address add {ip}/24 dev eth0",
            "ip link set eth0 up",
            f"ip route add default via 192.168.{self.number}.1 {route_options}",
        )
        return ip

    def _change_addresses(self, verb: str, addresses: tuple[str, str] | None = None) -> None:
        ip, ipv6 = addresses or (self.ip, self.ipv6)
        self.edge.configure(
            f"ip address {verb} {ip}/32 dev eth0", f"ip address {verb} {ipv6}/128 dev eth0 nodad"
        )
        self._router.configure(*(f"ip route {verb} {each} dev {self._port}" for each in (ip, ipv6)))


class Host:
    """`Internet.add_host` makes this machine. Its interface is `eth0`."""

    def __init__(
        self, site: Site, namespace: Namespace, lan_ip: str | None, stack: ExitStack
    ) -> None:
        self.site = site
        self._namespace = namespace
        self._lan_ip = lan_ip
        self._stack = stack

    @property
    def ip(self) -> str:
        return self._lan_ip or self.site.ip

    @property
    def public_ip(self) -> str:
        return self.site.ip

    @property
    def ipv6(self) -> str:
        if self.site.has_nat:
            raise ValueError("a host behind a NAT has no IPv6 address")
        return self.site.ipv6

    def run(self, command: str | Sequence[str]) -> str:
        """Returns the output, or raises if it fails. A string is split at its spaces."""
        return self._namespace.run(command)

    def start(self, command: Sequence[str]) -> Worker:
        """The worker ends with the `Internet`, at the latest."""
        return self._stack.enter_context(Worker(self._namespace.command(command)))

    def renumber(self) -> None:
        """Gives the host, or its NAT, new public addresses. The old ones fall silent."""
        self.site.renumber()


class Internet:
    """Joins hosts by a router.

    It adds `round_trip` seconds between any two sites, and up to `jitter` more each way.
    """

    def __init__(self, *, round_trip: float = 0.0, jitter: float = 0.0) -> None:
        self._round_trip, self._jitter = round_trip, jitter
        self._site_numbers = itertools.count(1)
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start_router()
            if self._round_trip or self._jitter:
                self._start_delay()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add_host(
        self,
        *,
        megabits: float | None = None,
        queue_seconds: float = 0.05,
        loss: float = 0.0,
        nat: Nat | None = None,
        congestion_control: str | None = None,
        beside: Host | None = None,
    ) -> Host:
        """Its link carries `megabits` each way, and drops what would queue for longer than stated.

        It also drops the part `loss` of what comes in. No socket can change a `congestion_control`
        that is given. A host `beside` another shares that one's NAT and link.
        """
        if beside is None:
            site = Site(next(self._site_numbers), self._router, self._stack)
            if megabits is not None:
                site.limit(megabits, queue_seconds)
            if loss:
                site.lose(loss)
            if nat is not None:
                site.start_nat(nat)
        elif not (site := beside.site).has_nat or nat or megabits or loss:
            raise ValueError("`beside` takes a host behind a NAT, and no link or NAT of its own")
        route_options = f"congctl lock {congestion_control}" if congestion_control else ""
        if not site.has_nat:
            site.route_out(route_options)
            return Host(site, site.edge, None, self._stack)
        namespace = create_namespace(self._stack)
        return Host(site, namespace, site.join_lan(namespace, route_options), self._stack)

    def partition(self, one_side: Iterable[Host], other_side: Iterable[Host]) -> None:
        """Drops all packets between the sides until `heal`. A host takes its whole site along."""
        ones, others = ({host.site.number for host in side} for side in (one_side, other_side))
        if ones & others:
            raise ValueError("a site cannot be on both sides of a partition")
        pairs = [*itertools.product(ones, others), *itertools.product(others, ones)]
        rules = [
            f"add rule inet internet forward iifname site{source} {destination} drop"
            for source, number in pairs
            for destination in (f"ip daddr 10.{number}.0.0/16", f"ip6 daddr fd00:{number}::/32")
        ]
        self._router.run(["nft", "\n".join(rules)])

    def heal(self) -> None:
        self._router.run("nft flush chain inet internet forward")

    def _start_router(self) -> None:
        self._router = create_namespace(self._stack)
        self._router.configure(
            "nft add table inet internet",
            "nft add chain inet internet forward { type filter hook forward priority filter; }",
            "sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1",
            "sysctl -w net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0",
            f"ip address add {_ROUTER_IP}/32 dev lo",
            "ip -4 route add blackhole default",
            "ip -6 route add blackhole default",
        )

    def _start_delay(self) -> None:
        """What is forwarded goes through the delay line, and what comes out of that goes on."""
        seconds = map(str, (self._round_trip / 2, self._jitter))
        command = [sys.executable, "-m", _DELAY_LINE, "delay", *seconds]
        self._stack.enter_context(Worker(self._router.command(command))).expect("ready")
        self._router.run("ip link set delay txqueuelen 10000 up")
        for family in ("-4", "-6"):
            self._router.configure(
                f"ip {family} route add default dev delay table 100",
                f"ip {family} rule add priority 1 iif lo table main",
                f"ip {family} rule add priority 2 iif delay table main",
                f"ip {family} rule add priority 3 table 100",
            )
