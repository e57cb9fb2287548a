"""Bringing a folder of embeddings up to date with its collection, in any number of processes."""

from __future__ import annotations

import json
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.backends.distributed import DistributedContext, is_torchrun_restart
from freezeframe.core.clips import clip_state
from freezeframe.core.errors import DataError, MediaError, StorageError, some_of
from freezeframe.core.files import locked, remove_drafts
from freezeframe.core.probes import digest_of_texts
from freezeframe.core.remote.urls import is_url
from freezeframe.core.signals import deferred_signals
from freezeframe.datasets.catalogue import LostPart, strings, texts_of
from freezeframe.datasets.errors import require_few
from freezeframe.embedding.folder import EmbeddingFolder, Manifest
from freezeframe.embedding.parts import Part, part_size_for, parts_of
from freezeframe.embedding.subjects import Subject
from freezeframe.inference.embedder import Embedder
from freezeframe.storage.manifest import differences


class _Plan(NamedTuple):
    manifest: Manifest
    wanted: list[str]
    to_do: list[Part]
    keys: str  # A digest of the items, which the parts know by their numbers.


@dataclass
class EmbedJob:
    model: str
    embedder: Embedder  # On a back end that works `alone`.
    subject: Subject
    folder: EmbeddingFolder
    distributed: DistributedContext
    lost: Sequence[LostPart]  # Of the data.

    def run(self, overwrite: bool, prune: bool) -> dict[str, Any]:
        """What was `kept`, `added` and `skipped`; nothing in any process but the main one."""
        folder, is_main = self.folder, self.distributed.is_main
        keys = digest_of_texts(texts_of(self.subject.keys))
        with ExitStack() as stack:
            if is_main and not is_url(folder.path):  # Two jobs in a bucket would write the same files.
                folder.read_manifest()
                stack.enter_context(locked(folder.path, StorageError(f"Another process is writing to {folder.path}.")))
                remove_drafts(folder.path)
            plan = self.distributed.all_gather_object(self._plan(keys, overwrite, prune) if is_main else None)[0]
            assert plan is not None
            if plan.keys != keys:
                raise DataError("The processes found different data. Every host needs the same, at the same path.")
            self._embed(self.distributed.shard(plan.to_do))
            self.distributed.all_gather_object(None)
            return self._finish(plan) if is_main else {}

    def _plan(self, keys: str, overwrite: bool, prune: bool) -> _Plan:
        """It also removes the parts that are out of date, so that no item is ever there twice."""
        folder, spec = self.folder, self.embedder.spec
        # Other precisions differ by rounding alone, so that a job may carry on with another kind of device.
        of_model = {key: value for key, value in spec.for_index().items() if not key.startswith("bank")}
        signature = {**self.subject.signature(self.embedder), **of_model, "fast": spec.precision == "fast"}
        signature = json.loads(json.dumps(signature))
        earlier = folder.read_manifest()
        if earlier and not overwrite and (found := differences(earlier.signature, signature)):
            raise StorageError(f"{folder.path} was made with {found}. Pass --overwrite, or choose another folder.")
        series = self.subject.series()
        size = part_size_for(sum(item.weight for items in series for item in items))
        manifest = Manifest(self.model, signature, earlier.part_size if earlier and not overwrite else size)
        parts = [part for items in series for part in parts_of(items, manifest.part_size, json.dumps(signature))]

        present, skipped = folder.parts(), folder.skipped()
        stale = present.difference(part.name for part in parts)
        if overwrite and not is_torchrun_restart():  # A restart repeats the command, and must keep what that has done.
            stale = present
        damaged = folder.damaged(present)
        if not (overwrite or prune):
            self._require_nothing_lost(stale - damaged)
        retried = {name for name, errors in skipped.items() if any(map(_may_pass, errors))}
        done = present - stale - retried - damaged
        folder.write_manifest(manifest)
        folder.remove_parts(present - done)
        folder.forget_skipped(skipped.keys() - done)
        return _Plan(manifest, [part.name for part in parts], [part for part in parts if part.name not in done], keys)

    def _require_nothing_lost(self, stale: set[str]) -> None:
        """A drive that is not mounted, or other data by mistake, must not cost what took days to compute."""
        chunks = [strings(column) for column in self.folder.keys_in(stale)]
        had = _without_places(pc.unique(pa.chunked_array(chunks, pa.large_string())))
        if len(gone := had.filter(pc.invert(pc.is_in(had, value_set=_without_places(self.subject.present))))):
            raise StorageError(
                f"{self.folder.path} has vectors of {len(gone):,} item(s) that the data now lacks: "
                f"{some_of((key[:200] for key in texts_of(gone)), 3)}. "
                "Pass --prune to drop them, or choose another folder."
            )

    def _embed(self, parts: Sequence[Part]) -> None:
        if not parts:
            return
        failed = 0
        own_count = len(self.subject.keys) / self.distributed.world_size
        with closing(self.subject.embed(self.embedder, parts)) as all_rows:
            for part, (table, errors) in zip(parts, all_rows):
                failed += len(errors)
                if errors:
                    self._require_few(errors[-1], failed, own_count)
                with deferred_signals() as stop:
                    self.folder.write_part(part.name, table, errors)
                stop.honour()

    def _require_few(self, latest: MediaError, count: int, total: float) -> None:
        data = self.embedder.data
        require_few(str(latest), count, round(total), data.strict, data.max_skipped)

    def _finish(self, plan: _Plan) -> dict[str, Any]:
        folder, total = self.folder, len(self.subject.keys)
        if folder.parts() != set(plan.wanted):
            raise StorageError(
                f"Some processes wrote to another {folder.path}. All hosts must share it, or give a URL."
            )
        skipped = folder.skipped()
        errors = sorted((error for own in skipped.values() for error in own), key=lambda error: error.path)
        if len(errors) == total:
            raise DataError(f"None of the {total:,} clips can be read. The first is {errors[0]}.")
        if errors:
            self._require_few(errors[-1], len(errors), total)
        lost = [part._asdict() for part in self.lost]
        folder.write_manifest(replace(plan.manifest, complete=not lost, lost=lost))
        added = sum(len(part.indices) - len(skipped.get(part.name, ())) for part in plan.to_do)
        return {
            "embeddings": str(folder.path),
            "of": plan.manifest.signature["of"],
            "dim": self.embedder.dim,
            "kept": total - added - len(errors),
            "added": added,
            "skipped": [{"path": error.path, "reason": error.reason} for error in errors],
            "lost": lost,
        }


def _without_places(keys: pa.Array) -> pa.Array:
    """A clip that has moved within its shard, or has changed there, is still the one of that name."""
    return pc.replace_substring_regex(keys, r"@\d+\+\d+(;[^/]*)?/", "/")


def _may_pass(error: MediaError) -> bool:
    """A file that is still not there needs no try. When it comes back, its part gets another name."""
    return error.kind.is_transient and bool(clip_state(error.path))
