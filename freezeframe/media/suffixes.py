"""Which files are videos and which are pictures, by their names and at most their first bytes."""

from __future__ import annotations

from pathlib import Path

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".3gpp", ".f4v", ".mkv", ".webm", ".avi", ".divx", ".gif"),
    *(".mpg", ".mpeg", ".mpe", ".m1v", ".m2v", ".vob", ".vro", ".mod", ".tod", ".ts", ".mts", ".m2ts", ".m2t"),
    *(".flv", ".wmv", ".asf", ".wtv", ".dvr-ms", ".ogv", ".ogm", ".mxf", ".dv", ".rm", ".rmvb", ".y4m", ".nut"),
    *(".h264", ".264", ".h265", ".hevc", ".mjpeg", ".mjpg"),
)
MAYBE_ANIMATED_SUFFIXES = (".png", ".apng", ".webp", ".avif")
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".bmp", ".tif", ".tiff", ".heic", ".heif", ".hif"),
    *MAYBE_ANIMATED_SUFFIXES,
)
MEDIA_SUFFIXES = (*VIDEO_SUFFIXES, *PICTURE_SUFFIXES)

_WEBP_ANIMATION_FLAG = 2


def has_picture_suffix(path: str) -> bool:
    return path.lower().endswith(PICTURE_SUFFIXES)


def is_picture(path: str) -> bool:
    """Whether it is a still. An animated picture counts as a video."""
    return has_picture_suffix(path) and not is_animation(path)


def is_animation(path: str) -> bool:
    if not path.lower().endswith(MAYBE_ANIMATED_SUFFIXES):
        return False
    try:
        if not Path(path).is_file():
            return False
        with Path(path).open("rb") as file:
            head = file.read(21)
            if head[8:16] == b"WEBPVP8X":
                return len(head) == 21 and bool(head[20] & _WEBP_ANIMATION_FLAG)
            if not head.startswith(b"\x89PNG"):
                return head[4:12] == b"ftypavis"
            # An animated PNG has its control chunk before its first pixels.
            file.seek(8)
            while len(chunk := file.read(8)) == 8 and chunk[4:] not in (b"acTL", b"IDAT"):
                file.seek(int.from_bytes(chunk[:4], "big") + 4, 1)
            return chunk[4:] == b"acTL"
    except (OSError, ValueError):  # Reading it will name the cause.
        return False
