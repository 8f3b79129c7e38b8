"""Which requests the API accepts: the token, and protection from other sites' pages."""

import secrets
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException

from headtally.live.web.server import is_loopback


class AccessControl:
    def __init__(self, token: str | None) -> None:
        self._token = token

    async def authorize(
        self,
        request: Request,
        bearer: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> None:
        if self._token is not None:
            presented_token = bearer.credentials if bearer else ""
            if not secrets.compare_digest(presented_token.encode(), self._token.encode()):
                challenge = {"WWW-Authenticate": "Bearer"}
                raise HTTPException(401, "send the token as `Authorization: Bearer`", challenge)
            return
        # Any website can make a browser request loopback, directly or through DNS rebinding.
        # After rebinding, the request is same-origin, and only the Host header differs.
        host = request.headers.get("host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not is_loopback(name) or _is_cross_origin(request):
            raise HTTPException(403, "other sites and host names need a token; set HEADTALLY_TOKEN")


async def require_same_origin(request: Request) -> None:
    """Refuse a change that another site's page requests, even with the token."""
    if _is_cross_origin(request):
        raise HTTPException(
            403,
            "changes are refused from other sites' pages; "
            "a reverse proxy must forward the Host header unchanged",
        )


def _is_cross_origin(request: Request) -> bool:
    """Browsers send Sec-Fetch-Site only to HTTPS and loopback. Other clients send no Origin."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
    return origin not in (None, f"http://{host}", f"https://{host}")
