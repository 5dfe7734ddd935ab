"""Who may read and who may write. docs/dashboard.md gives the rules as a table."""

import hmac
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from werkzeug.wrappers import Request

TOKEN_VARIABLE = "LONGWATCH_TOKEN"


@dataclass(frozen=True)
class Access:
    """`allowed_hosts` are the names under which a proxy offers a dashboard."""

    bound_to: str = "127.0.0.1"
    token: str = field(default="", repr=False)
    allowed_hosts: tuple[str, ...] = ()

    @property
    def read_only(self) -> bool:
        return not self.token and not is_loopback(self.bound_to)

    def read_refusal(self, request: Request) -> str | None:
        """Stops a site whose own name has been pointed at this machine from reading a private dashboard."""
        name = _host_name(f"//{request.host}")
        if not is_loopback(self.bound_to) or is_loopback(name) or self._is_allowed(name):
            return None
        return f"This dashboard answers to local names only. To use this name, start it with --allow-host {name}"

    def write_refusal(self, request: Request) -> str | None:
        if not self._is_same_origin(request):
            return "A write from another origin is refused. Behind a proxy, name it with --allow-host."
        if self.read_only:
            return f"This dashboard is read-only. To allow changes, start it with {TOKEN_VARIABLE} set."
        given = request.headers.get("Authorization", "")
        if self.token and not hmac.compare_digest(given.encode(), f"Bearer {self.token}".encode()):
            return f"The token is missing or wrong. It is the value of {TOKEN_VARIABLE} where the dashboard runs."
        return None

    def _is_same_origin(self, request: Request) -> bool:
        # Browsers send the first header over HTTPS and loopback, and the second with every POST. Scripts send neither.
        if (site := request.headers.get("Sec-Fetch-Site")) is not None:
            return site == "same-origin"
        if (origin := request.headers.get("Origin")) is None:
            return True
        return origin.partition("://")[2] == request.host or self._is_allowed(_host_name(origin))

    def _is_allowed(self, name: str) -> bool:
        return bool(name) and name in {_host_name(f"//{host}") for host in self.allowed_hosts}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
