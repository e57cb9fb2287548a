"""A LoRA step of SigLIP 2 against transformers with peft, on the same layers and at the same rank.

python -m benchmarks.tuning_step fp32 int8 fast --blocks 2 12
"""

from __future__ import annotations

import argparse
from contextlib import contextmanager
from typing import Any, Iterator

import torch
import torch.nn.functional as F

from benchmarks.timing import Call, all_apart, in_turn, print_ratios
from freezeframe.benchmarking.workload import workload
from freezeframe.config.loading import load_config

MODEL, DEPTH, RANK = "google/siglip2-base-patch16-224", 12, 8
FRAMES, SIZE, TOKENS = 4, 224, 64


def with_adapters(model: Any, blocks: int) -> Any:
    """transformers' SigLIP 2, with peft's adapters on the top so many blocks of each tower."""
    import peft

    top = "|".join(map(str, range(DEPTH - blocks, DEPTH)))
    layers = rf".*encoder\.layers\.({top})\..*(_proj|fc\d)"
    return peft.inject_adapter_in_model(peft.LoraConfig(r=RANK, target_modules=layers), model)


@contextmanager
def with_peft(blocks: int, batch: int) -> Iterator[Call]:
    import transformers

    model = with_adapters(transformers.AutoModel.from_pretrained(MODEL), blocks)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)
    pixels, tokens = torch.randn(batch * FRAMES, 3, SIZE, SIZE), torch.randint(1000, 30_000, (batch, TOKENS))

    def step() -> None:
        videos = model.vision_model(pixels).pooler_output.unflatten(0, (batch, FRAMES)).mean(dim=1)
        logits = F.normalize(model.text_model(tokens).pooler_output) @ F.normalize(videos).T / 0.02
        own = torch.arange(batch)
        (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)).backward()
        optimizer.step()
        optimizer.zero_grad()

    yield step


@contextmanager
def ours(precision: str, blocks: int, batch: int) -> Iterator[Call]:
    trained = {"train.freeze_video": -blocks, "train.freeze_text": -blocks, "model.lora.rank": RANK}
    sizes = {"model.num_frames": FRAMES, "train.batch_size": batch}
    with workload(
        load_config("own-clips", {**trained, **sizes, "backend": "cpu", "train.precision": precision})
    ) as work:
        yield work.time_call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("precisions", nargs="*", default=["fp32", "int8", "fast"])
    parser.add_argument("--blocks", type=int, nargs="+", default=[2], help="How many of the top ones get adapters.")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for blocks in arguments.blocks:
        makers: dict[str, tuple[Any, ...]] = {"transformers with peft": (with_peft, blocks, arguments.batch)}
        makers.update({name: (ours, name, blocks, arguments.batch) for name in arguments.precisions})
        print(f"\nLoRA on the top {blocks} blocks of each tower, {arguments.batch} clips a step")
        with all_apart(makers) as calls:
            print_ratios(in_turn(calls, arguments.rounds, untimed=0), arguments.batch)


if __name__ == "__main__":
    main()
