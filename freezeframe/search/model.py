"""Loading an index's model again, to embed queries."""

from __future__ import annotations

from pathlib import Path

from pydantic import ValidationError

from freezeframe.backends.choosing import choose_torch
from freezeframe.backends.settings import MachineSettings
from freezeframe.core.errors import ModelError, StorageError
from freezeframe.core.fingerprints import size_and_time_of
from freezeframe.core.paths import expand
from freezeframe.datasets.settings import DataSettings
from freezeframe.inference.commits import Commits
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.settings import EmbedSettings
from freezeframe.models.building import build_model
from freezeframe.models.hub import Repository
from freezeframe.models.names import find_model, has_commit
from freezeframe.models.revisions import is_on_hub
from freezeframe.models.settings import ModelSettings
from freezeframe.search.manifest import NAME, IndexManifest


def query_embedder(index: Path, manifest: IndexManifest, moved_to: str | None, machine: MachineSettings) -> Embedder:
    """It refuses any model but the one that made the index."""
    backend = choose_torch(machine)
    name = Commits([manifest.model]).recorded_for(moved_to or manifest.model)
    try:
        asked = ModelSettings(**{**manifest.model_settings, "init": name})
        settings = EmbedSettings(frames=manifest.asked["frames"])
    except ValidationError:
        raise StorageError(f"The settings in {index / NAME} are damaged. Index with --overwrite.") from None
    try:
        # The hub's cache never changes a file. A user may copy over one of theirs while a server has it open.
        model = build_model(asked, mapped=is_on_hub(name))
    except ModelError as error:
        raise ModelError(f"{error} If the index's model has moved, pass --model.") from None
    embedder = Embedder(model, backend, settings, DataSettings())
    known_weights = manifest.signature.get("weights") if _has_same_files(name, manifest) else None
    if found := manifest.differences_from(embedder.spec.for_index(known_weights)):
        raise ModelError(
            f"The index {index} was made with {found}. Pass --model with the model that made it (for one of "
            "the hub, NAME@REVISION), or index with --overwrite."
        )
    return embedder


def model_and_stamp(name: str) -> tuple[str, str]:
    """As an index records them."""
    path = expand(name)
    weights = sorted((find_model(path) or path).glob("*.safetensors")) or [path]
    return str(path.resolve()) if path.exists() else name, " ".join(map(size_and_time_of, weights))


def _has_same_files(name: str, manifest: IndexManifest) -> bool:
    """Hashing all weights takes longer than a query. Both these kinds of model have had their files' hashes checked."""
    is_pinned = is_on_hub(name) and has_commit(name) and Repository(name).base is None
    is_checked = is_pinned or find_model(expand(name)) is not None
    return is_checked and model_and_stamp(name) == (manifest.model, manifest.model_stamp)
