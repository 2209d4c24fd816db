"""The demo's `--monitor` runs a monitor on the demo's own node."""

import os
import socket
import sys
import threading
import webbrowser

from peergrad.dht import AsyncDHT
from peergrad.monitor import import_monitor


async def start_monitor(dht: AsyncDHT, run_id: str, listener: socket.socket) -> None:
    """Starts a monitor that closes with `dht`."""
    # In a thread, since importing torch would keep the node from answering for seconds.
    monitor = await dht.node.runtime.offload(import_monitor)
    url = (await monitor(dht, run_id, listener).start()).url
    print(f"The monitor is at {url}", flush=True)
    if sys.stdout.isatty() and _has_a_desktop():
        # Some browsers' commands return only when they are closed.
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()


def _has_a_desktop() -> bool:
    """Without one, a text browser would take over the terminal."""
    signs = "DISPLAY", "WAYLAND_DISPLAY", "BROWSER"
    return sys.platform != "linux" or any(map(os.environ.get, signs))
