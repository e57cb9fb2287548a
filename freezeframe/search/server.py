"""`freezeframe serve`: a REST API over an index, and a search page. It serves indexed files only, by id."""

# ruff: noqa: FA100 - FastAPI reads annotations at run time, on Python 3.8 too.
import asyncio
import ipaddress
import mimetypes
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, AsyncIterator, Dict, List, Optional

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from starlette.middleware.trustedhost import TrustedHostMiddleware

from freezeframe.core import limits
from freezeframe.core.console import logger, printable
from freezeframe.core.errors import ConfigError, FreezeframeError, MediaError
from freezeframe.search.index import Hit, Index
from freezeframe.search.library import UnknownFileError
from freezeframe.search.media import MediaPool, Segment, Transcode

_WEB = Path(__file__).with_name("web")
_PREVIEW_SECONDS = 20
_MAX_FOLDERS = 500
_SHUTDOWN_SECONDS = 1
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_TIME = Query(0.0, ge=0, le=1e7)
_END = Query(None, gt=0, le=1e7)


@dataclass(frozen=True)
class _File:
    """An indexed file that has been checked to be unchanged."""

    name: str
    path: Path
    version: str
    duration: float
    headers: Dict[str, str]

    def segment(self, start: float, end: Optional[float]) -> Segment:
        return Segment.of(self.path, self.version, self.duration, start, end or start + _PREVIEW_SECONDS)


def make_app(index: Index, hosts: Optional[List[str]] = None) -> FastAPI:
    """`hosts`, if given, are the only values of the Host header that it accepts."""
    media = MediaPool()
    search_pool = ThreadPoolExecutor(1)
    reload_lock = threading.Lock()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        media.close()

    app = FastAPI(
        docs_url=None, redoc_url=None, title="freezeframe", lifespan=lifespan, dependencies=[Depends(_add_headers)]
    )
    if hosts:  # Without this check, any web page could reach a loopback server by DNS rebinding.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts)
    app.exception_handler(FreezeframeError)(_refused)
    app.exception_handler(RequestValidationError)(_invalid)

    def latest_index() -> Index:
        nonlocal index
        with reload_lock:
            index = index.latest()
            return index

    latest = Depends(latest_index)

    def indexed_file(file_id: str, v: Optional[str] = None, current: Index = latest) -> _File:
        files = current.indexed_files
        number = files.number_of(file_id)
        files.require_as_indexed(number, v)
        duration = current.duration_of(file_id)
        # A browser may cache the response only if the URL identifies the content, by a hit's version.
        headers = {**_HEADERS, "Cache-Control": "private, max-age=3600"} if v else _HEADERS
        return _File(files.name(number), files.path(number), files.version(number), duration, headers)

    checked = Depends(indexed_file)

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return FileResponse(_WEB / "index.html", headers=_HEADERS)

    @app.get("/web/{name}", include_in_schema=False)
    def asset(name: str) -> Response:
        if name not in {path.name for path in _WEB.iterdir()}:
            raise HTTPException(404)
        return FileResponse(_WEB / name, headers=_HEADERS)

    @app.get("/api/info")
    def info(current: Index = latest) -> Dict[str, Any]:
        folders = sorted(current.indexed_files.folders, key=lambda folder: folder.count("/"))[:_MAX_FOLDERS]
        return {
            "library": printable(current.library.name),
            "files": current.files,
            "windows": current.windows,
            "folders": sorted(map(printable, folders)),
        }

    @app.get("/api/search")
    async def search(
        q: str = "",
        like: Optional[str] = None,
        t: float = _TIME,
        k: int = Query(24, ge=1, le=limits.HITS_SERVED),
        folder: Optional[str] = None,
        since: Optional[str] = None,
        until: Optional[str] = None,
        min_score: Optional[float] = None,
        current: Index = latest,
    ) -> List[Dict[str, Any]]:
        """Searches by the text `q`, or for moments `like` an indexed file at `t` seconds."""
        find = partial(current.search, q) if like is None else partial(current.more_like, like, t)
        job = search_pool.submit(find, k, folder=folder, since=since, until=until, min_score=min_score)
        return [_for_client(hit, current.library) for hit in await asyncio.wrap_future(job)]

    @app.get("/api/file/{file_id}")
    async def describe(file: _File = checked) -> Dict[str, Any]:
        """`plain` says that a browser's timeline for the file matches the index's. If not, play its preview."""
        picture = file.duration == 0
        return {
            "path": printable(file.name),
            "version": file.version,
            "duration": file.duration,
            "picture": picture,
            "plain": not picture and await media.has_plain_timeline(file.path),
        }

    @app.get("/api/thumbnail/{file_id}")
    async def thumbnail(file: _File = checked, t: float = _TIME, side: int = Query(240, ge=16, le=1080)) -> Response:
        jpeg = await media.thumbnail(file.path, file.version, min(t / (file.duration or 1), 0.9999), side)
        return Response(jpeg, media_type="image/jpeg", headers=file.headers)

    @app.get("/api/media/{file_id}")
    def original(file: _File = checked) -> Response:
        guessed = mimetypes.guess_type(file.path)[0] or ""
        media_type = guessed if guessed.startswith(("video/", "image/")) else "application/octet-stream"
        return FileResponse(file.path, media_type=media_type, headers=file.headers)

    @app.get("/api/preview/{file_id}")
    async def preview(
        request: Request, file: _File = checked, t: float = _TIME, end: Optional[float] = _END
    ) -> Response:
        """A small MP4 from `t`, for a file that a browser cannot play. It streams while it is being transcoded."""
        segment = file.segment(max(0.0, min(t, file.duration - 0.1)), end)
        if segment.is_picture:
            raise ConfigError("A picture has no preview. Ask for its thumbnail.")
        # Safari asks for ranges, and those need the whole file.
        wants_range = request.headers.get("range", "bytes=0-") != "bytes=0-"
        return await _send_mp4(media.transcode(segment, preview=True), request, complete=wants_range)

    @app.get("/api/clip/{file_id}")
    async def clip(request: Request, file: _File = checked, t: float = _TIME, end: Optional[float] = _END) -> Response:
        """From `t` to `end` as an MP4 to save, at full size and with its audio. A picture is sent unchanged."""
        segment = file.segment(t, end)
        name = printable(segment.file_name)
        if segment.is_picture:
            return FileResponse(file.path, media_type="application/octet-stream", filename=name, headers=_HEADERS)
        return await _send_mp4(media.transcode(segment, preview=False), request, complete=True, name=name)

    return app


def _add_headers(response: Response) -> None:
    """Adds the common headers on the routes that return JSON."""
    response.headers.update(_HEADERS)


async def _send_mp4(transcode: Transcode, request: Request, complete: bool, name: Optional[str] = None) -> Response:
    """Streams from the first bytes, unless it must be `complete`. With a `name`, it is sent as a download."""
    await transcode.wait(complete, request.is_disconnected)
    if transcode.cancelled:
        return Response(status_code=204)
    if transcode.job.done():
        return FileResponse(transcode.path, media_type="video/mp4", filename=name, headers=_HEADERS)
    headers = {**_HEADERS, "Cache-Control": "no-store"}  # The transcode may still fail midway.
    return StreamingResponse(transcode.stream(), media_type="video/mp4", headers=headers)


def _for_client(hit: Hit, library: Path) -> Hit:
    """Makes the path relative, so that it does not reveal where the library is."""
    return {**hit, "path": printable(Path(hit["path"]).relative_to(library).as_posix()), "picture": hit["end"] == 0}


def _refused(request: Request, error: FreezeframeError) -> Response:
    status = 404 if isinstance(error, (MediaError, UnknownFileError)) else 400
    if isinstance(error, MediaError):  # The message must not reveal the file's path on this machine.
        detail = f"That file cannot be read: {error.reason.replace(error.path, 'it')}."
    elif isinstance(error, UnknownFileError):
        detail = "No indexed file has that id. It may have been renamed or removed."
    else:
        detail = str(error)
    return JSONResponse({"detail": printable(detail)}, status, _HEADERS)


def _invalid(request: Request, error: RequestValidationError) -> Response:
    detail = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
    return JSONResponse({"detail": detail}, 400, _HEADERS)


def serve(index: Index, host: str, port: int) -> None:
    """Serves until Ctrl-C. Port 0 takes a free port."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from None
    with listener:
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        if not is_local:
            logger.warning("there is no password: whoever can reach this machine can watch the library.")
        index.search("warm up", 1)  # This loads the model, so that the first request does not wait for it.
        # Starlette cannot check an IPv6 literal.
        app = make_app(index, ["localhost", host, address] if is_local and ":" not in host else None)
        # A browser keeps a video's connection open for as long as it likes, so stopping cannot wait for that.
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS))
        # uvicorn handles Ctrl-C and SIGTERM, and a closed terminal must clean up in the same way.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, server.handle_exit)
        logger.info(f"Open http://{f'[{host}]' if ':' in host else host}:{port}/  (Ctrl-C stops it)")
        server.run([listener])
