"""This module serves the monitor's routes, which are all read-only."""

import dataclasses
import math
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler

from peergrad.monitor._metrics import CONTENT_TYPE, render_metrics
from peergrad.monitor._recording._time_series import TimePoint
from peergrad.monitor._report import RunReport

FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/chart.js": ("chart.js", "text/javascript"),
    "/format.js": ("format.js", "text/javascript"),
    "/stages.js": ("stages.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
HEADERS = {
    # Should a peer's text ever get into the markup, it could still run and load nothing.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
SHUTDOWN_SECONDS = 1.0


class WebServer:
    """Serves the page, its JSON and the metrics on a socket that is already open."""

    def __init__(
        self,
        listener: socket.socket,
        report: Callable[[], RunReport],
        history: Callable[[], Sequence[TimePoint]],
    ) -> None:
        self._listener = listener
        host, port = listener.getsockname()[:2]
        bound = ip_address(host)
        self._is_local = bound.is_loopback
        if bound.is_unspecified:
            host = "127.0.0.1" if bound.version == 4 else "::1"
        self.url = f"http://[{host}]:{port}/" if bound.version == 6 else f"http://{host}:{port}/"

        async def metrics(_: web.Request) -> web.Response:
            return web.Response(
                body=render_metrics(report()), headers={"Content-Type": CONTENT_TYPE}
            )

        application = web.Application(middlewares=[self._guard])
        application.router.add_get("/metrics", metrics)
        application.router.add_get("/status.json", _json_route(report))
        application.router.add_get("/history.json", _json_route(history))
        for path, (name, kind) in FILES.items():
            application.router.add_get(path, _file_route(name, kind))
        self._runner = web.AppRunner(
            application, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS
        )

    async def open(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener).start()

    async def close(self) -> None:
        if self._runner.server:
            await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # Any web site can point a name of its own at loopback, and then read what is served there.
        if self._is_local and not _is_local_name(request.headers.get("Host", "localhost")):
            raise web.HTTPForbidden(text="Ask for localhost, or start the monitor with --host.\n")
        response = await handler(request)
        response.headers.update(HEADERS)
        return response


def _is_local_name(header: str) -> bool:
    name = re.sub(":[0-9]*$", "", header).strip("[]").lower()
    try:
        ip_address(name)
    except ValueError:
        return name == "localhost"
    return True


def _file_route(name: str, kind: str) -> Handler:
    text = (files("peergrad.monitor") / "page" / name).read_text(encoding="utf-8")

    async def answer(_: web.Request) -> web.Response:
        return web.Response(text=text, content_type=kind)

    return answer


def _json_route(source: Callable[[], object]) -> Handler:
    async def answer(_: web.Request) -> web.Response:
        return web.json_response(_to_json(source()))

    return answer


def _to_json(value: object) -> object:
    """JSON has no NaN and no infinity, so those become null."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _to_json(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_to_json(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
