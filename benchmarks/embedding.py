"""Embedding clips of 4 frames, and captions, with SigLIP 2: transformers and its peers against each of our precisions.

Decoding is left out. The peers need `pip install onnx onnxruntime openvino nncf`.

python -m benchmarks.embedding captions.csv --peers
"""

from __future__ import annotations

import argparse
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import freezeframe
from benchmarks.timing import Call, all_apart, in_turn, print_ratios
from freezeframe.backends.openvino_runtime import import_openvino
from freezeframe.core.host import cores, has_bf16, kept_heap
from freezeframe.datasets import Source
from freezeframe.datasets.opening import open_first
from freezeframe.datasets.transforms import resize

MODEL, FRAMES, TOKENS = "google/siglip2-base-patch16-224", 4, 64
CAPTIONS = 16

# Clips, uint8 (B, T, 3, S, S), or a list of captions -> their embeddings (B, E).
Embed = Callable[[Any], np.ndarray]


class StockVision(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tower = transformers.AutoModel.from_pretrained(MODEL).vision_model.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.tower(pixels).pooler_output


def read_clips(paths: Sequence[str]) -> np.ndarray:
    """uint8 (B, T, 3, S, S), resized as SigLIP 2's processor does."""
    return np.stack([resize(freezeframe.read_frames(path, FRAMES), 224, 224).numpy() for path in paths])


def pixels_of(clips: np.ndarray) -> np.ndarray:
    """uint8 (B, T, 3, S, S) -> normalised (B * T, 3, S, S)."""
    return clips.reshape(-1, *clips.shape[2:]).astype(np.float32) / 127.5 - 1


def mean_of_frames(vectors: Any) -> np.ndarray:
    """(B * T, E) -> (B, E)."""
    return F.normalize(F.normalize(torch.as_tensor(vectors)).unflatten(0, (-1, FRAMES)).mean(dim=1)).numpy()


@contextmanager
def stock() -> Iterator[Embed]:
    model = StockVision()
    with torch.inference_mode():
        yield lambda clips: mean_of_frames(model(torch.from_numpy(pixels_of(clips))))


@contextmanager
def stock_text() -> Iterator[Embed]:
    tower = transformers.AutoModel.from_pretrained(MODEL).text_model.eval()
    tokenize = transformers.AutoTokenizer.from_pretrained(MODEL)
    options = {"padding": "max_length", "max_length": TOKENS, "truncation": True, "return_tensors": "pt"}
    with torch.inference_mode():
        yield lambda captions: F.normalize(tower(tokenize(captions, **options).input_ids).pooler_output).numpy()


def export_onnx(path: Path, clips: np.ndarray) -> None:
    example = (torch.from_numpy(pixels_of(clips[:1])),)
    axes = {"pixels": {0: "frames"}}
    torch.onnx.export(StockVision(), example, path, input_names=["pixels"], dynamic_axes=axes, dynamo=False)


@contextmanager
def onnx_runtime_int8(path: Path) -> Iterator[Embed]:
    """Dynamic quantization, which it advises for transformers. The reduced range is for processors without VNNI."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    quantized = path.with_name("int8.onnx")
    quantize_dynamic(path, quantized, ["MatMul"], per_channel=True, reduce_range=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(quantized, options)
    yield lambda clips: mean_of_frames(session.run(None, {"pixels": pixels_of(clips)})[0])


@contextmanager
def openvino_int8(path: Path, calibration: np.ndarray) -> Iterator[Embed]:
    """NNCF's post-training quantization, with its preset for transformers."""
    openvino = import_openvino()  # That also keeps NNCF from reporting its use.
    import nncf

    core = openvino.Core()
    frames = nncf.Dataset(list(pixels_of(calibration)[:, None]))
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": FRAMES * len(calibration)}
    if not has_bf16():  # It would choose bfloat16 even where oneDNN is limited to AVX2, and then fail.
        core.set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    model = core.compile_model(nncf.quantize(core.read_model(path), frames, **options), "CPU")
    yield lambda clips: mean_of_frames(model(pixels_of(clips))[0])


@contextmanager
def ours(way: str) -> Iterator[Embed]:
    """A precision, or `PRECISION:RUNTIME`."""
    precision, _, runtime = way.partition(":")
    settings = {"backend": "cpu", "eval.precision": precision, "eval.runtime": runtime or None}
    model = freezeframe.load(MODEL, settings).embedder

    def embed(inputs: np.ndarray | list[str]) -> np.ndarray:
        if isinstance(inputs, list):
            return model.encode_text(inputs).vector.numpy()
        return model.encode_clips(torch.from_numpy(inputs)).vector.numpy()

    with model.backend.session(), kept_heap():  # As in `freezeframe eval` and `freezeframe index`.
        yield embed


@contextmanager
def embedding(inputs: Any, make: Callable[..., ContextManager[Embed]], *arguments: Any) -> Iterator[Call]:
    with make(*arguments) as embed:
        yield lambda: embed(inputs)


def compare(makers: dict[str, tuple[Any, ...]], inputs: Any, rounds: int, unit: str) -> None:
    with all_apart({name: (embedding, inputs, *maker) for name, maker in makers.items()}, warm_up=False) as rivals:
        vectors = {name: call() for name, call in rivals.items()}
        print_ratios(in_turn(rivals, rounds, untimed=0), len(inputs), unit)
    expected = vectors.pop("transformers")
    for name, found in vectors.items():
        cosines = (found * expected).sum(axis=1)
        print(f"{name}: cosine with transformers {cosines.mean():.6f} on average, {cosines.min():.6f} at least")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8", "fast"], help="Or fast:torch.")
    parser.add_argument("--peers", action="store_true", help="Also time ONNX Runtime's and OpenVINO's int8.")
    parser.add_argument("--clips", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    catalogue, _ = open_first(Source(path=arguments.table), ["train"])
    clips, calibration = np.split(read_clips(catalogue.paths.to_pylist()[: 2 * arguments.clips]), 2)
    with tempfile.TemporaryDirectory() as folder:
        makers: dict[str, tuple[Any, ...]] = {"transformers": (stock,)}
        if arguments.peers:
            path = Path(folder, "model.onnx")
            export_onnx(path, clips)
            makers["ONNX Runtime, int8"] = (onnx_runtime_int8, path)
            makers["OpenVINO, int8"] = (openvino_int8, path, calibration)
        makers.update({name: (ours, name) for name in arguments.precisions})
        compare(makers, clips, arguments.rounds, "clips")
    captions = list(dict.fromkeys(caption.lower() for caption in catalogue.captions.to_pylist()))[:CAPTIONS]
    makers = {"transformers": (stock_text,), **{name: (ours, name) for name in arguments.precisions}}
    compare(makers, captions, arguments.rounds, "captions")


if __name__ == "__main__":
    main()
