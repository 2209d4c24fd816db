"""This program is a network device that hands back each packet after a delay.

Its arguments are the device's name, the seconds, and the most seconds of jitter on top, which keeps
the packets' order. It stands in for netem, which not every kernel has. It ends when its input does.
"""

import contextlib
import fcntl
import os
import random
import select
import struct
import sys
import time
from collections import deque

from tools.worker import say

# From linux/if_tun.h. With a virtio header and offloads, TCP's large packets pass in one piece.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4, TUN_F_TSO6, TUN_F_TSO_ECN = 0x1, 0x2, 0x4, 0x8
MAX_PACKET_BYTES = 2**17
# So that a flood coming in cannot hold up the packets that are due.
MAX_PACKETS_PER_TURN = 64
# A wake-up costs more than a packet does, so a busy line collects packets for this long.
TICK_SECONDS = 0.0005


def open_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    request = struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR)
    fcntl.ioctl(device, TUNSETIFF, request)
    fcntl.ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6 | TUN_F_TSO_ECN)
    return device


def delay_packets(device: int, seconds: float, jitter: float) -> None:
    held: deque[tuple[float, bytes]] = deque()
    buffer = memoryview(bytearray(MAX_PACKET_BYTES))
    while True:
        wait = max(held[0][0] - time.monotonic(), 0) if held else None
        if sys.stdin in select.select([device, sys.stdin], [], [], wait)[0]:
            return
        now = time.monotonic()
        while held and held[0][0] <= now:
            os.write(device, held.popleft()[1])
        try:
            for _ in range(MAX_PACKETS_PER_TURN):
                size = os.readv(device, [buffer])
                due_at = time.monotonic() + seconds + random.uniform(0, jitter)
                held.append((due_at, bytes(buffer[:size])))
        except BlockingIOError:
            time.sleep(TICK_SECONDS)


def main(name: str, seconds: float, jitter: float) -> None:
    with contextlib.suppress(PermissionError):
        os.nice(-10)  # A real path does not slow down when its hosts are busy.
    device = open_device(name)
    say(ready=True)
    delay_packets(device, seconds, jitter)


if __name__ == "__main__":
    main(sys.argv[1], *map(float, sys.argv[2:]))
