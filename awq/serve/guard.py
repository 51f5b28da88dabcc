"""Who may talk to the server.

A web page can send requests to this machine. Its browser then names the page in Origin; or, if the page's own name was
pointed at this machine, that name stands in Host.
"""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from awq.serve.errors import ApiError
from awq.serve.settings import HttpSettings

OPEN_PATH = "/health"  # needs no key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """On another address than loopback, clients come by any name, and the key keeps pages out."""

    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        settings = self._settings
        host = re.sub(r":\d*$", "", headers.get("host", "").lower()).strip("[]")
        if is_loopback(settings.host.lower()) and not is_loopback(host) and host not in settings.allowed_hosts:
            return ApiError(403, "The Host header doesn't name this machine. Use localhost, or --allow-host.")
        if "origin" in headers and headers["origin"] not in settings.allowed_origins:
            return ApiError(403, "Web pages may not use this server. To let one, start it with --allow-origin.")
        if settings.api_key is not None and path != OPEN_PATH:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), settings.api_key.encode()):
                return ApiError(
                    401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.", code="invalid_api_key"
                )
        return None
