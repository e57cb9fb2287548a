"""Files of tensors: reading them without running any code in them, writing them, and fingerprinting weights."""

from __future__ import annotations

import pickle
import tarfile
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Mapping

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from freezeframe.core.errors import ModelError, StorageError, first_line, reported_as
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.core.paths import native_path
from freezeframe.core.pickles import DataUnpickler

_STATE_KEYS = ("state_dict", "model", "model_state_dict", "module")  # Where trainers put a model's weights.
_STORAGES = ("Float", "Half", "BFloat16", "Double", "Long", "Int", "Short", "Char", "Byte", "Bool")


class _TensorUnpickler(DataUnpickler):
    allowed = DataUnpickler.allowed | {
        "torch._utils._rebuild_tensor_v2",
        "torch._utils._rebuild_parameter",
        *(f"torch.{kind}Storage" for kind in _STORAGES),
    }


# `weights_only=True` refuses original checkpoints, which hold an object of their trainer's config class.
_INERT_PICKLE = SimpleNamespace(
    __name__=pickle.__name__,
    Unpickler=_TensorUnpickler,
    load=lambda file, **options: _TensorUnpickler(file, **options).load(),
)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors or `torch.save` file, looking into its `state_dict` if it has one."""
    # A damaged pickle can raise nearly anything.
    with reported_as(ModelError, f"{path} is damaged or unreadable", Exception), path.open("rb") as file:
        head = file.read(9)
        if head[8:] == b"{":
            with native_path(path) as name:
                return safetensors.torch.load_file(name)
        if not head.startswith((b"PK", b"\x80")) or _bypasses_unpickler(path, head):
            raise ModelError(f"{path} is not a checkpoint: it is neither safetensors nor from torch.save.")
        file.seek(0)
        content = torch.load(file, map_location="cpu", pickle_module=_INERT_PICKLE, weights_only=False)
    content = content if isinstance(content, dict) else {}
    state = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), dict)), content)
    found = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    if not found:
        raise ModelError(f"{path} holds no weights.")
    return found


def _bypasses_unpickler(path: Path, head: bytes) -> bool:
    """Whether `torch.load` would take the file for TorchScript or a tar archive, which bypass our reader."""
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("constants.pkl") for name in archive.namelist())
    return tarfile.is_tarfile(path)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    plain, addresses = {}, set()
    for name, value in tensors.items():
        value = value.detach().cpu().contiguous()
        # safetensors refuses tied weights.
        plain[name] = value.clone() if value.data_ptr() in addresses else value
        addresses.add(value.data_ptr())
    try:
        with native_path(path.parent) as folder:
            safetensors.torch.save_file(plain, f"{folder}/{path.name}")
    except safetensors.SafetensorError as error:  # It wraps the system's errors, a full disk among them.
        raise StorageError(f"Cannot write {path}: {first_line(error)}") from None
    # Newer versions write through a private temporary file, which colleagues could not read.
    path.chmod(path.parent.stat().st_mode & 0o666)


def fingerprint_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Tells whether two sets of weights are the same. Nobody forges them, so a fast checksum is enough."""
    return fingerprint_text(
        f"{name} {tuple(value.shape)} {zlib.crc32(_whole(value.detach()).float().cpu().reshape(-1).numpy().data)}\n"
        for name, value in tensors.items()
    )


def _whole(tensor: Any) -> Tensor:
    """Under FSDP, every process must ask alike."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
