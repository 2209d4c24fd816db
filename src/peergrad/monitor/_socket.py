"""The page's socket is opened first, so that a port in use is named before torch loads."""

import errno
import socket

from peergrad.utils import UsageError, describe_os_error

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8470


def open_socket(port: int, host: str = DEFAULT_HOST) -> socket.socket:
    if not 0 <= port < 2**16:
        raise UsageError(f"the monitor's port must be from 0 to 65535, not {port}")
    try:
        choices = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise UsageError(f"--host must be an IP address or a known name, not {host!r}") from None
    family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        cause = describe_os_error(error)
        advice = "; choose another, or 0 for any" if error.errno == errno.EADDRINUSE else ""
        raise UsageError(f"cannot serve on port {port} of {host}: {cause}{advice}") from None
