"""What a store's vectors depend on, and whether a model can use those that a catalogue comes with."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from freezeframe.core.errors import ConfigError, DataError
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.store import Store
from freezeframe.datasets.stored_clips import StoredParts
from freezeframe.models.dual_encoder import Model
from freezeframe.models.fingerprint import fingerprint_tensors
from freezeframe.models.layers import Tower
from freezeframe.store.manifest import differences


def _weights(tower: Tower) -> str:
    return fingerprint_tensors(
        (f"{number}.{name}", value)
        for number, stage in enumerate(tower.stages())
        for name, value in stage.named_parameters()
    )


class Signatures:
    """Those of one model. While it is `training`, a tower that learns can use no stored vectors."""

    def __init__(self, model: Model, training: bool = False, takes_vectors: bool = True) -> None:
        self._model, self._training, self._takes_vectors = model, training, takes_vectors

    def of(self, model: Model) -> Signatures:
        return Signatures(model, self._training, self._takes_vectors)

    @cached_property
    def vision(self) -> dict[str, Any]:
        architecture = self._model.architecture
        if architecture.video.family == "space-time":
            raise ConfigError("A space-time tower has no vector for each frame. Store frames, or use SigLIP or CLIP.")
        pixels = architecture.pixels.model_dump(mode="json")
        return {"weights": _weights(self._model.network.video), "image_size": architecture.video.size, **pixels}

    @cached_property
    def text(self) -> dict[str, Any]:
        tokenizer = self._model.tokenizer
        # By what it does, because each version of the library writes the same definition differently.
        probe = tokenizer.encode("A dog's Crème brûlée, 2024!")
        return {
            "weights": _weights(self._model.network.text),
            "tokenizer": fingerprint_text([f"{tokenizer.vocabulary} {tokenizer.pad_id} {probe}"]),
            "max_tokens": tokenizer.max_tokens,
        }

    def usable(self, catalogue: Catalogue, frames: int, pixels: bool = False) -> StoredParts:
        """Raises, with the difference, for a store that has neither frames nor vectors that will do.

        With `pixels`, only frames will.
        """
        stores = [source for source in catalogue.sources if isinstance(source, Store)]
        whole = len(stores) == len(catalogue.sources)
        no_pixels = "vectors have no pixels for train.mixup.domain=data" if pixels else ""
        obstacles = {store: no_pixels or self._obstacle(store, "vision") for store in stores}
        video = whole and not any(obstacles.values())
        text, sound = self.text_is_stored(catalogue), self._all_have(catalogue, "audio")
        architecture = self._model.architecture
        patches = (architecture.video.grid**2 + (architecture.video.family == "clip"), architecture.video.width)
        parts = StoredParts(
            video, text, sound, patches * (video and architecture.reranks_patches), text and architecture.reranks_tokens
        )
        for store, obstacle in obstacles.items():
            if not parts.video and "frames" not in store.signatures:
                why = obstacle or "it is mixed with data that has no vectors"
                raise DataError(f"The store {store.folder} holds no frames, and {why}. Make another store.")
            self._require_enough(store, "vision" if parts.video else "frames", frames)
        return parts

    def text_is_stored(self, catalogue: Catalogue) -> bool:
        return self._all_have(catalogue, "text")

    def _all_have(self, catalogue: Catalogue, table: str) -> bool:
        return all(isinstance(store, Store) and not self._obstacle(store, table) for store in catalogue.sources)

    def _obstacle(self, store: Store, table: str) -> str:
        architecture, network = self._model.architecture, self._model.network
        if table not in store.signatures:
            return f"no {table} vectors"
        if not self._takes_vectors:
            return "IPUs cannot use its vectors"
        if table == "audio":
            return differences(store.signatures[table], architecture.sound.model_dump()) if architecture.sound else "-"
        tower = network.text if table == "text" else network.video
        if table == "vision" and architecture.video.family == "space-time":
            return "a space-time tower cannot use its vectors"
        if self._training and tower.learns():
            return "its vectors would go stale unless train.freeze_video=all"
        parts, wanted = (
            ("tokens", architecture.reranks_tokens) if table == "text" else ("patches", architecture.reranks_patches)
        )
        if wanted and not store.signatures[table][parts]:
            return f"no {parts} for the reranker (preprocess.extractors.{table}.{parts})"
        found = differences(store.signatures[table], self.text if table == "text" else self.vision)
        return found and f"its vectors were made with {found}"

    def _require_enough(self, store: Store, table: str, frames: int) -> None:
        stored, size = store.signatures[table], self._model.architecture.video.size
        if stored["count"] < frames:
            raise DataError(f"The store {store.folder} has {stored['count']} frame(s) of each clip, not {frames}.")
        if table == "frames" and stored["short_side"] < size:
            raise DataError(
                f"The store {store.folder} has frames of {stored['short_side']} pixels, and the model takes {size}."
            )
