"""`freezeframe serve`: a JSON API over an index, and one page. It serves indexed files only, by id."""

# ruff: noqa: FA100 - FastAPI reads annotations at run time, on Python 3.8 too.
import ipaddress
import mimetypes
import socket
import tempfile
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any, Dict, List, Optional

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from starlette.middleware.trustedhost import TrustedHostMiddleware

from freezeframe.core import limits
from freezeframe.core.console import say, warn
from freezeframe.core.errors import ConfigError, DataError, FreezeframeError, MediaError
from freezeframe.core.files import replacing
from freezeframe.media.jpeg import encode_jpeg
from freezeframe.media.reading import Reader
from freezeframe.media.suffixes import is_picture
from freezeframe.media.writing import write_video
from freezeframe.search.index import Index

_WEB = Path(__file__).with_name("web")
_PREVIEW_RATE, _PREVIEW_SECONDS, _PREVIEW_SIDE, _KEPT_PREVIEWS = 10, 20, 360, 64
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
}
_SECONDS = Query(0.0, ge=0, le=1e7)


class _Media:
    """Thumbnails and previews of indexed files."""

    def __init__(self, index: Index) -> None:
        self._index, self._files, self._scratch = index, Reader(deadline=30), tempfile.TemporaryDirectory()
        self._encoding = threading.Lock()
        self.thumbnail = lru_cache(maxsize=1024)(self._thumbnail)

    def _frames(self, file_id: str, times: Any, side: int) -> np.ndarray:
        shares = np.minimum(np.asarray(times) / (self._index.duration_of(file_id) or 1), 0.9999)
        return self._files.read(self._index.path_of(file_id), shares.tolist(), side)

    def _thumbnail(self, file_id: str, time: float, side: int) -> bytes:
        return encode_jpeg(self._frames(file_id, [time], side)[0], 85)

    def preview(self, file_id: str, start: float) -> Path:
        """A silent MP4 from `start`, for what a browser cannot play."""
        folder, duration = Path(self._scratch.name), self._index.duration_of(file_id)
        path = folder / f"{file_id}-{start:.2f}.mp4"
        with self._encoding:
            if not path.is_file():
                count = max(1, int(min(_PREVIEW_SECONDS, duration - start) * _PREVIEW_RATE))
                frames = self._frames(file_id, start + np.arange(count) / _PREVIEW_RATE, _PREVIEW_SIDE)
                even = np.pad(frames, [(0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0)], "edge")
                with replacing(path) as draft:
                    write_video(draft, even, _PREVIEW_RATE)
                for old in sorted(folder.glob("*.mp4"), key=lambda one: one.stat().st_mtime)[:-_KEPT_PREVIEWS]:
                    old.unlink()
        return path


def make_app(index: Index, hosts: Optional[List[str]] = None) -> FastAPI:
    """`hosts` are the only names that it answers to, if given."""
    app, media, searching = FastAPI(docs_url=None, redoc_url=None, title="freezeframe"), _Media(index), threading.Lock()
    if hosts:  # Else any web page could reach a loopback server through a name of its own.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts)

    def path_of(file_id: str) -> str:
        try:
            return index.path_of(file_id)
        except DataError:
            raise HTTPException(404, "No indexed file has that id.") from None

    @app.exception_handler(FreezeframeError)
    def refused(request: Request, error: FreezeframeError) -> Response:
        if isinstance(error, MediaError):  # Its reason, but not where it lies on this machine.
            return JSONResponse({"detail": f"That file cannot be read: {error.reason}."}, 404)
        return JSONResponse({"detail": str(error)}, 400)

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> Response:
        return JSONResponse({"detail": "; ".join(f"{one['loc'][-1]}: {one['msg']}" for one in error.errors())}, 400)

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return FileResponse(_WEB / "index.html", headers=_HEADERS)

    @app.get("/web/{name}", include_in_schema=False)
    def asset(name: str) -> Response:
        if name not in ("app.js", "style.css", "icon.svg"):
            raise HTTPException(404)
        return FileResponse(_WEB / name, headers=_HEADERS)

    @app.get("/api/info")
    def info() -> Dict[str, Any]:
        return {"library": index.library.name, "files": index.files, "windows": index.windows}

    @app.get("/api/search")
    def search(
        q: str = "", like: Optional[str] = None, t: float = _SECONDS, k: int = Query(24, ge=1, le=limits.HITS_SERVED)
    ) -> List[Dict[str, Any]]:
        """By the sentence `q`, or `like` an indexed file at `t` seconds. Paths are relative to the library."""
        if like is not None:
            path_of(like)
        with searching:
            hits = index.search(q, k) if like is None else index.more_like(like, t, k)
        return [
            {**hit, "path": Path(hit["path"]).relative_to(index.library).as_posix(), "picture": is_picture(hit["path"])}
            for hit in hits
        ]

    @app.get("/api/thumbnail/{file_id}")
    def thumbnail(file_id: str, t: float = _SECONDS, side: int = Query(240, ge=16, le=1080)) -> Response:
        path_of(file_id)
        headers = {**_HEADERS, "Cache-Control": "private, max-age=3600"}
        return Response(media.thumbnail(file_id, t, side), media_type="image/jpeg", headers=headers)

    @app.get("/api/media/{file_id}")
    def original(file_id: str) -> Response:
        path = path_of(file_id)
        if not Path(path).is_file():
            raise MediaError(path, "the file does not exist")
        kind = mimetypes.guess_type(path)[0] or ""
        shown = kind if kind.startswith(("video/", "image/")) else "application/octet-stream"
        return FileResponse(path, media_type=shown, headers=_HEADERS)

    @app.get("/api/preview/{file_id}")
    def preview(file_id: str, t: float = _SECONDS) -> Response:
        path_of(file_id)
        return FileResponse(media.preview(file_id, t), media_type="video/mp4", headers=_HEADERS)

    return app


def serve(index: Index, host: str, port: int) -> None:
    """Until Ctrl-C. Port 0 takes a free one."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host.") from None
    with listener:
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        if not is_local:
            warn("there is no password: whoever can reach this machine can watch the library.")
        index.search("loading the model now", 1)
        say(f"Open http://{f'[{host}]' if ':' in host else host}:{port}/  (Ctrl-C stops it)")
        # Starlette cannot check an IPv6 literal.
        app = make_app(index, ["localhost", host, address] if is_local and ":" not in host else None)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
