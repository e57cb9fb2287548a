"""ONNX: a graph for each modality, with dynamic numbers of samples, frames and tokens."""

from __future__ import annotations

import inspect
import io
import json
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Mapping, Sequence

import tokenizers
import torch
from torch import Tensor

from freezeframe.backends.costs import UNFUSED_KERNELS
from freezeframe.batch import Audio, Text
from freezeframe.core.errors import ModelError, first_line
from freezeframe.core.paths import native_path
from freezeframe.core.plugins import require
from freezeframe.exporting import checks
from freezeframe.inference.inputs import eval_transform
from freezeframe.models.dual_encoder import ModelBundle
from freezeframe.models.layers import Traceable
from freezeframe.models.speech import SpeechModel

_OPSET = 17
Inputs = Mapping[str, Tensor]


def require_packages() -> None:
    for package in ("onnx", "onnxruntime"):
        require(package, "Exporting to ONNX", extra="onnx")


def write(model: ModelBundle, folder: Path) -> None:
    with torch.no_grad(), UNFUSED_KERNELS.applied_to(model.network):
        _write_text(model, folder)
        _write_video(model, folder)
        if model.architecture.audio:
            _write_audio(model, folder)
    preprocess, video = model.architecture.preprocess, model.architecture.video
    settings = {
        **preprocess.model_dump(include={"short_side", "crop", "interpolation"}),
        "shrink_to": eval_transform(model).decode_side,
        "size": video.size,
        "frames": video.frames,
        "max_frames": video.frames if model.network.has_temporal_embedding or video.focus else None,
        "temperature": model.temperature,
    }
    (folder / "preprocessing.json").write_text(json.dumps(settings, indent=2) + "\n")


def _write_text(model: ModelBundle, folder: Path) -> None:
    own = checks.own_tokenizer(model)
    tokenizer = tokenizers.Tokenizer.from_str(own.definition)
    tokenizer.enable_truncation(own.max_tokens)
    length = own.max_tokens if own.always_pad else None
    tokenizer.enable_padding(pad_id=own.pad_id, pad_token=tokenizer.id_to_token(own.pad_id), length=length)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")

    def inputs_of(captions: list[str]) -> Inputs:
        encodings = tokenizer.encode_batch([own.prepare(caption) for caption in captions])
        return {
            "input_ids": torch.tensor([encoding.ids for encoding in encodings]),
            "attention_mask": torch.tensor([encoding.attention_mask for encoding in encodings]),
        }

    graph = Traceable(model.network, lambda *text: model.network.encode_text(Text(*text)).vector)
    axes = dict.fromkeys(("input_ids", "attention_mask"), ("batch", "tokens"))
    _export(graph, inputs_of(checks.CAPTIONS[1:]), axes, folder / "text.onnx", [inputs_of(checks.CAPTIONS)])


def _write_video(model: ModelBundle, folder: Path) -> None:
    audio = model.architecture.audio

    def inputs_of(clips: int, frames: int) -> Inputs:
        inputs = {"frames": checks.example_frames(model, clips, min(frames, model.architecture.video.frames))}
        if audio:
            inputs["audio_features"] = torch.linspace(-1, 1, clips * audio.width).reshape(clips, -1)
            inputs["has_audio"] = torch.arange(clips) % 2 == 0
        return inputs

    def encode(frames: Tensor, *sound: Tensor) -> Tensor:
        return model.network.encode_video(frames, Audio(*sound) if sound else None).vector

    axes: dict[str, tuple[str, ...]] = {
        "frames": ("batch", "time"),
        "audio_features": ("batch",),
        "has_audio": ("batch",),
    }
    lengths = [2, 1, 3]
    if model.architecture.video.focus:  # Which frames are early and which late is fixed by tracing.
        axes["frames"], lengths = ("batch",), [model.architecture.video.frames] * 3
    example, *others = map(inputs_of, [2, 3, 1], lengths)
    _export(Traceable(model.network, encode), example, axes, folder / "video.onnx", others)


def _write_audio(model: ModelBundle, folder: Path) -> None:
    """From one clip's samples (n,) at 16 kHz to its `audio_features` (1, A)."""
    assert model.architecture.audio is not None
    speech = SpeechModel(model.architecture.audio, list(model.speech_files))
    waveform = torch.randn(16_000, generator=torch.Generator().manual_seed(0))
    graph = Traceable(speech, lambda samples: speech.mean_features(samples)[None])
    examples = [{"waveform": waveform[:length]} for length in (8_000, 16_000, 12_345)]
    _export(graph, examples[0], {"waveform": ("samples",)}, folder / "audio.onnx", examples[1:])


def _export(
    graph: Traceable, example: Inputs, axes: Mapping[str, tuple[str, ...]], path: Path, others: Sequence[Inputs]
) -> None:
    """`others` have other shapes than the `example` that is traced, and show whether the graph really is dynamic."""
    import onnxruntime

    dynamic_axes = {"embedding": {0: "batch"}, **{name: dict(enumerate(axes[name])) for name in example}}
    # The tracing exporter is the one that both supported versions of torch have.
    options: dict[str, Any] = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    options.update(input_names=list(example), output_names=["embedding"], dynamic_axes=dynamic_axes)
    with native_path(path.parent) as folder:
        try:
            with warnings.catch_warnings(), redirect_stdout(io.StringIO()):  # torch 2.0.1 prints a banner.
                warnings.simplefilter("ignore")  # They are of shapes that may be fixed, which is checked below.
                torch.onnx.export(
                    graph.eval(), tuple(example.values()), f"{folder}/{path.name}", opset_version=_OPSET, **options
                )
            session = onnxruntime.InferenceSession(f"{folder}/{path.name}", providers=["CPUExecutionProvider"])
            used = [one.name for one in session.get_inputs()]
            outputs = [session.run(None, {name: inputs[name].numpy() for name in used})[0] for inputs in others]
        except Exception as error:  # The exporter and the runtime each have many errors of their own.
            raise ModelError(f"{path.name} cannot be made with dynamic shapes: {first_line(error)}") from None
    for inputs, output in zip(others, outputs):
        checks.require_same(graph(*inputs.values()), output, f"embeddings in {path.name}")
