"""Embedding clips of 4 frames, and captions, with SigLIP 2: transformers and its peers against each of our precisions.

Decoding is left out. The peers need `pip install onnx onnxruntime openvino nncf`.

python -m benchmarks.embedding ../shared/data/fullrate/captions.csv --peers
"""

from __future__ import annotations

import argparse
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import freezeframe
from benchmarks.timing import Call, all_apart, in_turn, print_ratios
from freezeframe.core.host import cores, kept_heap
from freezeframe.datasets import Source
from freezeframe.datasets.registry import open_first
from freezeframe.datasets.transforms import resize

MODEL, FRAMES, TOKENS = "google/siglip2-base-patch16-224", 4, 64
CAPTIONS = 16


class StockVision(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tower = transformers.AutoModel.from_pretrained(MODEL).vision_model.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.tower(pixels).pooler_output


def pixels_of(clips: np.ndarray) -> np.ndarray:
    """uint8 (B, T, 3, S, S) -> normalised (B * T, 3, S, S)."""
    return clips.reshape(-1, *clips.shape[2:]).astype(np.float32) / 127.5 - 1


def mean_of_frames(vectors: Any) -> np.ndarray:
    """(B * T, E) -> (B, E)."""
    return F.normalize(F.normalize(torch.as_tensor(vectors)).unflatten(0, (-1, FRAMES)).mean(dim=1)).numpy()


@contextmanager
def stock(clips: np.ndarray) -> Iterator[Call]:
    model = StockVision()
    with torch.inference_mode():
        yield lambda: mean_of_frames(model(torch.from_numpy(pixels_of(clips))))


@contextmanager
def stock_text(captions: list[str]) -> Iterator[Call]:
    tower = transformers.AutoModel.from_pretrained(MODEL).text_model.eval()
    tokenize = transformers.AutoTokenizer.from_pretrained(MODEL)
    options = {"padding": "max_length", "max_length": TOKENS, "truncation": True, "return_tensors": "pt"}
    with torch.inference_mode():
        yield lambda: F.normalize(tower(tokenize(captions, **options).input_ids).pooler_output).numpy()


def export_onnx(path: Path, clips: np.ndarray) -> None:
    example = (torch.from_numpy(pixels_of(clips[:1])),)
    axes = {"pixels": {0: "frames"}}
    torch.onnx.export(StockVision(), example, path, input_names=["pixels"], dynamic_axes=axes, dynamo=False)


@contextmanager
def onnx_runtime_int8(clips: np.ndarray, path: Path) -> Iterator[Call]:
    """Dynamic quantization, which it advises for transformers. The reduced range is for processors without VNNI."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    quantized = path.with_name("int8.onnx")
    quantize_dynamic(path, quantized, ["MatMul"], per_channel=True, reduce_range=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(quantized, options)
    yield lambda: mean_of_frames(session.run(None, {"pixels": pixels_of(clips)})[0])


@contextmanager
def openvino_int8(clips: np.ndarray, path: Path, calibration: np.ndarray) -> Iterator[Call]:
    """NNCF's post-training quantization, with its preset for transformers."""
    import nncf
    import openvino

    core = openvino.Core()
    frames = nncf.Dataset(list(pixels_of(calibration)[:, None]))
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": FRAMES * len(calibration)}
    model = core.compile_model(nncf.quantize(core.read_model(path), frames, **options), "CPU")
    yield lambda: mean_of_frames(model(pixels_of(clips))[0])


@contextmanager
def ours(inputs: np.ndarray | list[str], precision: str) -> Iterator[Call]:
    model = freezeframe.load(MODEL, {"backend": "cpu", "eval.precision": precision}).embedder
    with model.backend.session(), kept_heap():  # As in `freezeframe eval` and `freezeframe index`.
        if isinstance(inputs, list):
            yield lambda: model.encode_text(inputs).vector.numpy()
        else:
            yield lambda: model.encode_clips(torch.from_numpy(inputs)).vector.numpy()


def compare(makers: dict[str, tuple[Any, ...]], rounds: int, count: int, unit: str) -> None:
    with all_apart(makers, warm_up=False) as rivals:
        vectors = {name: call() for name, call in rivals.items()}
        print_ratios(in_turn(rivals, rounds, untimed=0), count, unit)
    expected = vectors.pop("transformers")
    for name, found in vectors.items():
        cosines = (found * expected).sum(axis=1)
        print(f"{name}: cosine with transformers {cosines.mean():.6f} on average, {cosines.min():.6f} at least")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8", "fast"])
    parser.add_argument("--peers", action="store_true", help="Also time ONNX Runtime's and OpenVINO's int8.")
    parser.add_argument("--clips", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    catalogue, _ = open_first(Source(path=arguments.table), ["train"])
    frames = (freezeframe.read_frames(catalogue.path(video), FRAMES) for video in range(2 * arguments.clips))
    clips, calibration = np.split(np.stack([resize(clip, 224, 224).numpy() for clip in frames]), 2)
    with tempfile.TemporaryDirectory() as folder:
        makers: dict[str, tuple[Any, ...]] = {"transformers": (stock, clips)}
        if arguments.peers:
            path = Path(folder, "model.onnx")
            export_onnx(path, clips)
            makers["ONNX Runtime, int8"] = (onnx_runtime_int8, clips, path)
            makers["OpenVINO, int8"] = (openvino_int8, clips, path, calibration)
        makers.update({name: (ours, clips, name) for name in arguments.precisions})
        compare(makers, arguments.rounds, len(clips), "clips")
    captions = list(dict.fromkeys(caption.lower() for caption in catalogue.captions.to_pylist()))[:CAPTIONS]
    makers = {"transformers": (stock_text, captions), **{name: (ours, captions, name) for name in arguments.precisions}}
    compare(makers, arguments.rounds, len(captions), "captions")


if __name__ == "__main__":
    main()
