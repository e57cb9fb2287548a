"""URLs as text: telling them from paths, keeping credentials out of them, and which of them the user has named."""

from __future__ import annotations

import posixpath
import re
from typing import Iterable

from freezeframe.core.errors import ConfigError

URL = r"^[A-Za-z][A-Za-z0-9+]+://"  # A single letter would be a Windows drive.
_URL = re.compile(URL)
# A password may hold slashes. A colon before digits alone starts a port, and an `@` elsewhere may start a revision.
_USER = r"(?<=://)[^/:\s]*:(?!\d+(?:/|$))\S*?@|(?:(?<=http://)|(?<=https://))[^/\s]*@"
_SECRET = re.compile(rf"{_USER}|\?[\w.-]+=[^\s'\"]*", re.IGNORECASE)

_named: set[str] = set()


def is_url(path: object) -> bool:
    return _URL.match(str(path)) is not None


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()


def is_web(url: str) -> bool:
    """A web server lists no folders."""
    return scheme_of(url) in ("http", "https")


def root_of(url: str) -> str:
    """Its scheme, with its bucket or host."""
    return "/".join(url.split("/", 3)[:3])


def normalized(url: str) -> str:
    """Without `.`, `..` and doubled slashes, so that comparing prefixes tells where it leads."""
    _, _, host, *key = url.split("/", 3)
    return f"{scheme_of(url)}://{host}{posixpath.normpath('/' + ''.join(key).lstrip('/')).rstrip('/')}"


def without_secrets(text: str) -> str:
    """A message without the user names, passwords and queries of its URLs. A server may redirect to a signed one."""
    return re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", _SECRET.sub("", text))


def require_no_secret(url: str) -> None:
    """A URL is written into configs, records and reports, so it must not be what grants access."""
    if without_secrets(url) != url:
        raise ConfigError(
            f"The URL {without_secrets(url)} has a password or a query, which would be written into the results. "
            "Give credentials through the environment or ~/.netrc, and the URL without them."
        )


def allow(urls: Iterable[str]) -> None:
    """Records that the user has named these, and with them all that lies below. Nothing else is ever requested."""
    _named.update(map(normalized, urls))


def allowed() -> frozenset[str]:
    return frozenset(_named)


def was_named(url: str) -> bool:
    return url in _named


def is_allowed(url: str) -> bool:
    if "/.." in url or "%2e" in url.lower():  # A web server would follow either out of the folder.
        url = normalized(re.sub("%2e", ".", url, flags=re.IGNORECASE))
    while url.count("/") > 2 and url not in _named:
        url = url.rpartition("/")[0]
    return url in _named
