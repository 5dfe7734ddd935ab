"""What is on screen. The URL holds all of it, so links, reloading and Back need no other state."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, urlencode

QueryValue = str | int | None


@dataclass(frozen=True)
class View:
    """A page and its query. Pages lie side by side and links are relative, so they work under any prefix."""

    page: str = ""
    query: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, url: str) -> Self:
        path, _, search = url.partition("?")
        return cls(path.rpartition("/")[2], dict(parse_qsl(search)))

    def get(self, name: str, default: str = "") -> str:
        return self.query.get(name, default)

    def choice(self, name: str, options: Collection[str]) -> str:
        """The parameter's value if it is on offer, or else the first option: an old link may name what is gone."""
        return self.query[name] if self.query.get(name) in options else next(iter(options))

    def number(self, name: str) -> int | None:
        text = self.get(name)
        return int(text) if text.isdecimal() and len(text) < 19 else None

    def changed(self, **changes: QueryValue) -> str:
        """A link to this view with some parameters set, or removed where they are None."""
        return _href(self.page, {**self.query, **changes})

    def link(self, page: str, **query: QueryValue) -> str:
        """A link to another view of the same project."""
        return _href(page, {"project": self.get("project"), **query})

    def download(self) -> str:
        return _href(f"{self.page or 'regressions'}.csv", self.query)


def _href(page: str, query: Mapping[str, QueryValue]) -> str:
    search = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return (page or "./") + (f"?{search}" if search else "")
