"""Reading files of tensors without running anything in them, and renaming what they hold."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Iterable, Mapping

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from freezeframe.core.errors import ModelError, StorageError, first_line
from freezeframe.core.paths import native_path
from freezeframe.core.serialization import DataUnpickler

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
    try:
        with path.open("rb") as file:
            head = file.read(9)
            if head[8:] == b"{":
                with native_path(path) as name:
                    return safetensors.torch.load_file(name)
            if not head.startswith((b"PK", b"\x80")) or _hands_over(path, head):
                raise ModelError(f"{path} is not a checkpoint: it is neither safetensors nor from torch.save.")
            file.seek(0)
            content = torch.load(file, map_location="cpu", pickle_module=_INERT_PICKLE, weights_only=False)
    except ModelError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ModelError(f"{path} is damaged or unreadable ({first_line(error)}).") from None
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    found = {k: v for k, v in state.items() if isinstance(v, Tensor)} if isinstance(state, dict) else {}
    if not found:
        raise ModelError(f"{path} holds no weights.")
    return found


def _hands_over(path: Path, head: bytes) -> bool:
    """Whether `torch.load` would take the file for TorchScript or a tar archive, which bypass our reader."""
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("constants.pkl") for name in archive.namelist())
    import tarfile

    return tarfile.is_tarfile(path)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    plain = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    try:
        with native_path(path.parent) as folder:
            safetensors.torch.save_file(plain, f"{folder}/{path.name}")
    except safetensors.SafetensorError as error:  # It wraps the system's errors, a full disk among them.
        raise StorageError(f"Cannot write {path}: {first_line(error)}") from None
    # Newer versions write through a private temporary file, which colleagues could not read.
    path.chmod(path.parent.stat().st_mode & 0o666)


class Renamer:
    """Moves tensors from another library's names to ours; a missing one is an error that names it."""

    def __init__(self, origin: str, tensors: Mapping[str, Tensor], prefixes: Iterable[str] = ()) -> None:
        self.origin = origin
        self.renamed: dict[str, Tensor] = {}
        self.theirs: dict[str, Tensor] = {}
        self.used: set[str] = set()
        wrappers = tuple(prefixes)
        for name, value in tensors.items():
            while name.startswith(wrappers):
                name = name.partition(".")[2]
            # BERT's first checkpoints name a norm's weights as TensorFlow did.
            self.theirs[name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")] = value

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.theirs:
            raise ModelError(f"{self.origin} lacks the tensor {name}.")
        self.used.add(name)
        return self.theirs[name]

    def layer(self, ours: str, *theirs: str, parts: Iterable[str] = ("weight", "bias")) -> None:
        """A layer's weight and bias. Several of `theirs` are stacked, as q, k and v are."""
        for part in parts:
            values = [self[f"{name}.{part}"] for name in theirs]
            self.renamed[f"{ours}.{part}"] = torch.cat(values) if len(values) > 1 else values[0]

    def blocks(self, ours: str, theirs: str, layers: Mapping[str, Any]) -> int:
        """Every numbered block under `theirs`, by a map from our layers to one or several of theirs."""
        numbers = [int(name[len(theirs) + 1 :].split(".")[0]) for name in self.theirs if name.startswith(f"{theirs}.")]
        depth = max(numbers, default=0) + 1
        for number in range(depth):
            for layer, sources in layers.items():
                names = [sources] if isinstance(sources, str) else sources
                self.layer(f"{ours}.{number}.{layer}", *(f"{theirs}.{number}.{name}" for name in names))
        return depth
