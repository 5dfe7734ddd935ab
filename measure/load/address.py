"""Where a server is and how to sign in to it. Secrets stay in here, and are struck from whatever the server says."""

import ipaddress
import json
import re
import socket
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import quote, quote_plus

import psutil
from yarl import URL

from longwatch.measure.load.errors import EndpointError

KEY_VARIABLES = ("LONGWATCH_API_KEY", "OPENAI_API_KEY")
_EXAMPLE = "such as http://127.0.0.1:8000 or https://example.org/v1"
_MAX_QUOTED_CHARACTERS = 300
_MIN_TOKEN_CHARACTERS = 6  # A shorter user name or query value is no credential, and occurs in ordinary text.


@dataclass(frozen=True)
class Endpoint:
    """`base` is the API's root, such as http://127.0.0.1:8000/v1. It has no credentials, and may be shown."""

    base: URL
    names_chat: bool = False
    query: str = field(default="", repr=False)
    authorization: str = field(default="", repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def parse(cls, text: str, environ: Mapping[str, str]) -> Self:
        """`text` is the server's address, the API's root, or one of its routes. Messages never repeat it."""
        url = _parse_url(text.strip())
        secrets = [one for one in (url.user, *url.query.values()) if one and len(one) >= _MIN_TOKEN_CHARACTERS]
        authorization = ""
        if key := _api_key(environ):
            authorization = f"Bearer {key}"
            secrets.append(key)
        if url.user or url.password:
            pair = b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            authorization = f"Basic {pair}"
            secrets += [pair, url.password or "", url.raw_password or ""]
        path = url.raw_path.rstrip("/")
        root = re.sub(r"/(chat/completions|completions|models)$", "", path)
        if root == path and not re.search(r"/v\d[^/]*(/|$)", path):
            root += "/v1"
        base = url.origin().with_path(root, encoded=True)
        return cls(base, path.endswith("/chat/completions"), url.raw_query_string, authorization, _spellings(secrets))

    def page(self, text: str) -> Self:
        """Another address, whose `base` is the page itself. Our credentials go along only to the same server."""
        other, url = self.parse(text, {}), _parse_url(text.strip())
        base = url.origin().with_path(url.raw_path if url.raw_path.strip("/") else "/metrics", encoded=True)
        if other.authorization or base.origin() != self.base.origin():
            return replace(other, base=base)
        return replace(other, base=base, authorization=self.authorization, secrets=self.secrets + other.secrets)

    def __str__(self) -> str:
        return str(self.base)

    @property
    def is_local(self) -> bool:
        host = self.base.host or ""
        own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
        if host in {"localhost", socket.gethostname().lower(), *own}:
            return True
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        return address.is_loopback or address.is_unspecified

    def url(self, route: str) -> URL:
        """A route under the API's root or, with a leading `../`, beside it. An empty one is the root itself."""
        url = self.base.parent / route[3:] if route.startswith("../") else self.base / route if route else self.base
        return URL(f"{url}?{self.query}", encoded=True) if self.query else url

    def quote(self, text: str) -> str:
        """Text from the server as one short line that cannot steer a terminal or give a secret away."""
        for secret in self.secrets:
            text = text.replace(secret, "***")
        line = " ".join("".join(one if one.isprintable() else " " for one in text).split())
        return line if len(line) <= _MAX_QUOTED_CHARACTERS else line[:_MAX_QUOTED_CHARACTERS] + "…"

    def without_secrets(self, text: str) -> str:
        """For answers and names, which a placeholder key such as "x" must leave as they are."""
        for secret in self.secrets:
            if len(secret) >= _MIN_TOKEN_CHARACTERS:
                text = text.replace(secret, "***")
        return text


def _parse_url(text: str) -> URL:
    try:
        url = URL(text if "://" in text else f"http://{text}")
        (url.host or "").encode("idna")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or " " in text or not text.isprintable():
        raise EndpointError(f"the URL is not an http or https address; give one {_EXAMPLE}")
    if "@" in url.raw_path + url.raw_query_string + url.raw_fragment:
        raise EndpointError("the URL has an @ after its host; in a password, write / as %2F, ? as %3F and # as %23")
    return url


def _api_key(environ: Mapping[str, str]) -> str:
    for name in KEY_VARIABLES:
        if key := environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise EndpointError(f"{name} has a character that no HTTP header can carry; set it again")
            return key
    return ""


def _spellings(secrets: list[str]) -> tuple[str, ...]:
    """As a server might echo them. Longest first, so that no part of one survives the removal of another."""
    forms = {
        form
        for one in filter(None, secrets)
        for form in (one, quote(one), quote(one, safe=""), quote_plus(one), json.dumps(one)[1:-1], repr(one)[1:-1])
    }
    return tuple(sorted(forms | {form.replace("/", "\\/") for form in forms}, key=len, reverse=True))
