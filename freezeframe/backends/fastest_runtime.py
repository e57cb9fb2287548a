"""Which runtime embeds when `eval.runtime` names none: this machine's fastest, among those that are as accurate."""

from __future__ import annotations

import math
import timeit
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import torch
import torch.nn.functional as F
from torch import Tensor

from freezeframe.backends import cpu_kernels
from freezeframe.backends.devices import Device
from freezeframe.backends.runtime import Runtime, RuntimeOptions, runtimes
from freezeframe.core.console import logger
from freezeframe.core.errors import ModelError
from freezeframe.models.dual_encoder import DualEncoder

# How much lower a runtime's mean cosine with float32's vectors may be than that of torch at the same precision.
MOST_COSINE_LOST = 0.005
_TRIAL_FRAMES = 4
_ROUNDS = 2


def fastest_runtime(network: DualEncoder, options: RuntimeOptions, device: Device) -> Runtime:
    """Only int8 has rivals: float32 gains too little to repay compiling. The choice is cached for each architecture."""
    own = runtimes["torch"](network, options, device)
    if own.matmul_library != "int8" or not network.video.is_built_in:
        return own
    openvino = _installed_version("openvino")
    if openvino is None:
        return own
    candidates = {"torch": own, "openvino": runtimes["openvino"](network, options._replace(name="openvino"), device)}
    video = network.architecture.video
    model = f"{video.family} of width {video.width} and depth {video.depth}, {video.grid} patches a side"
    about = [f"openvino {openvino}", model, own.precision]
    chosen = cpu_kernels.cached_choice(about, list(candidates), partial(time_runtimes, network, candidates))
    for name in candidates.keys() - {chosen}:
        candidates[name].pause()
    candidates[chosen].options = options  # It was named only so that a failure in the trial would show.
    return candidates[chosen]


def _installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def time_runtimes(network: DualEncoder, candidates: dict[str, Runtime]) -> dict[str, float]:
    """The least seconds of each. They are infinite for one that fails, or is less accurate than the first."""
    logger.info(f"Timing {' and '.join(candidates)}, once for this machine and this kind of model.")
    own = next(iter(candidates.values()))
    clips = _trial_clips(network, min(torch.get_num_threads(), own.clips_per_call))
    with torch.no_grad():
        exact = network.eval().video.features(clips[:2]).pooled
    seconds, cosines = dict.fromkeys(candidates, math.inf), {}
    for name, runtime in candidates.items():
        try:
            vectors = runtime.video_features(clips, False).pooled[:2].float()
        except ModelError:
            continue
        cosines[name] = float(F.cosine_similarity(vectors, exact, dim=-1).mean())
    accurate = [name for name, cosine in cosines.items() if cosine >= cosines[own.name] - MOST_COSINE_LOST]
    for name in _ROUNDS * accurate:
        taken = timeit.timeit(partial(candidates[name].video_features, clips, False), number=1)
        seconds[name] = min(seconds[name], taken)
    return seconds


def _trial_clips(network: DualEncoder, pairs: int) -> Tensor:
    """uint8 (2 * pairs, T, 3, S, S) of smooth patterns. In every other clip, only a third of the frame changes."""
    video = network.architecture.video
    shape = (2 * pairs, min(video.frames, _TRIAL_FRAMES))
    coarse = 255 * torch.rand(math.prod(shape), 3, 12, 12, generator=torch.Generator().manual_seed(0))
    clips = F.interpolate(coarse, size=video.size, mode="bilinear").to(torch.uint8).unflatten(0, shape)
    still_rows = slice(video.size // 3, None)
    clips[1::2, :, :, still_rows] = clips[1::2, :1, :, still_rows].clone()
    return clips
