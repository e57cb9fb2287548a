"""Requests to a store: fsspec's client for each, and what becomes of one that fails."""

from __future__ import annotations

import errno
import os
import random
import threading
import time
from typing import Any, Callable, TypeVar

from freezeframe.core.errors import ConfigError, FreezeframeError, RemoteError, first_line
from freezeframe.core.host import number_in_environment
from freezeframe.core.plugins import require
from freezeframe.core.remote import urls

Result = TypeVar("Result")

IN_FLIGHT = 32  # The requests that one process makes at once, to hide their latency.
_RETRY_SECONDS = 60.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 10.0
_S3_SCHEMES = ("s3", "s3a")
_GONE, _DENIED, _CHANGED = (404, 410), (401, 403), 412
_PASSING = (400, 408, 429)  # S3 gives the first for a timeout too, and aiohttp for an answer that was cut short.


class DeniedError(RemoteError):
    """S3 and some web servers also answer so for an object that does not exist."""


class ChangedError(RemoteError):
    """The object is no longer of the version that was asked for."""


_lock = threading.Lock()
# By process too. A forked one must neither use its parent's connections nor close them by dropping their client.
_clients: dict[tuple[int, str], Any] = {}


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _clients:
        from fsspec import asyn

        if not hasattr(asyn, "reset_after_fork"):  # Newer versions restart their thread themselves.
            asyn.reset_lock()


os.register_at_fork(after_in_child=_reset_after_fork)


def is_s3(url: str) -> bool:
    return urls.scheme_of(url) in _S3_SCHEMES


def _client(url: str) -> Any:
    key = os.getpid(), urls.root_of(url)
    with _lock:
        if key not in _clients:
            _clients[key] = _new_client(key[1])
        return _clients[key]


def _new_client(root: str) -> Any:
    """Credentials and endpoints come from wherever that library looks for them, and never pass through our code."""
    import fsspec

    configured = fsspec.config.conf.get(urls.scheme_of(root), {})
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if is_s3(root):
        require("s3fs", "s3://", extra="s3")
        ours = {"max_pool_connections": 2 * IN_FLIGHT, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = {**ours, **configured.get("config_kwargs", {})}
    elif urls.is_web(root):
        require("aiohttp", "https://")
        options["client_kwargs"] = {"trust_env": True, **configured.get("client_kwargs", {})}
    try:
        client, _ = fsspec.core.url_to_fs(root, **options)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{urls.scheme_of(root)}:// cannot be read: {first_line(error).rstrip('.')}.") from None
    if is_s3(root):
        client.retries = 1  # Retries within our own would multiply the wait for a lasting fault.
        request(root, "reach", lambda _: client.connect(), client)  # Threads that each did this would race.
    return client


def request(url: str, verb: str, send: Callable[[Any], Result], client: Any = None) -> Result:
    """What `send(client)` returns, after as many tries as passing faults need.

    An object that is absent, or that the user has not named, raises OSError, as a local file would. Any other
    fault raises RemoteError, which is no OSError, so that nothing takes it for a bad clip and goes on without.
    """
    if client is None and not urls.is_allowed(url):
        raise PermissionError(errno.EACCES, "its URL is not one that was named, or that data.allow_urls has", url)
    client = client or _client(url)
    patience = number_in_environment("FREEZEFRAME_RETRY_SECONDS", _RETRY_SECONDS)
    first_fault, pause = None, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return send(client)
        except FreezeframeError:
            raise
        except Exception as error:  # Each store's library has errors of its own.
            cause = _raise_if_lasting(url, verb, error)
        first_fault = first_fault or time.monotonic()
        if time.monotonic() - first_fault >= patience:
            raise RemoteError(f"Cannot {verb} {url}, after trying for {patience:g} s: {cause}.")
        time.sleep(pause * (0.5 + random.SystemRandom().random()))  # Processes must not all come back together.
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _raise_if_lasting(url: str, verb: str, error: BaseException) -> str:
    """Returns a clause for a fault that may pass."""
    if urls.is_web(url) and error.__cause__ is not None:
        error = error.__cause__  # fsspec calls any fault of a web server a missing file.
    code = _http_code(error) or _http_code(error.__cause__)
    cause = urls.without_secrets(first_line(error)).rstrip(".")
    if code in _GONE or (code is None and isinstance(error, FileNotFoundError)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
    if type(error).__name__ == "NoCredentialsError":
        fix = "Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or for a public bucket FSSPEC_S3_ANON=true."
        raise RemoteError(f"Cannot {verb} {url}: there are no credentials. {fix}") from None
    if type(error).__name__ == "ParamValidationError":
        raise RemoteError(f"Cannot {verb} {url}: that is not a valid name of a bucket.") from None
    if code in _DENIED or isinstance(error, PermissionError):
        raise DeniedError(f"Cannot {verb} {url}: access is denied ({cause}). Check your credentials.") from None
    if code == _CHANGED:
        raise ChangedError(f"{url} changed while it was being read. Run the command again.") from None
    is_refused = code is not None and 300 <= code < 500 and code not in _PASSING
    if is_refused or isinstance(error, (ValueError, TypeError, NotImplementedError)):
        raise RemoteError(f"Cannot {verb} {url}: {cause}.") from None
    return cause


def _http_code(error: BaseException | None) -> int | None:
    """From an error of botocore, aiohttp, gcsfs or huggingface_hub."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    code = getattr(response, "status_code", None) or getattr(error, "status", None) or getattr(error, "code", None)
    return code if isinstance(code, int) else None
