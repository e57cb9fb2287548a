"""Computing only the patches that change, against computing all."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import freezeframe
from freezeframe.models.architecture import TransformerConfig
from freezeframe.models.layers import Block
from freezeframe.models.patch_reuse import changed_patches, run_with_patch_reuse
from tests import tiny


def noise(*shape, seed=0):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
@given(changes=st.lists(st.lists(st.booleans(), min_size=5, max_size=5), max_size=4))
def test_it_equals_keeping_each_blocks_inputs_from_the_frame_before(changes):
    generator = torch.Generator().manual_seed(0)
    blocks = [Block(TransformerConfig(width=8, hidden=16, heads=2, depth=1)) for _ in range(2)]
    for weight in (weight for block in blocks for weight in block.parameters()):
        weight.normal_(std=0.3, generator=generator)
    has_changed = torch.tensor([[True] * 5, *changes])
    x = torch.randn(len(has_changed), 5, 8, generator=generator)
    kept, expected = [torch.zeros(5, 8)] * 3, []
    for frame, mask in zip(x, has_changed[:, :, None]):
        kept[0] = torch.where(mask, frame, kept[0])
        for number, block in enumerate(blocks):
            kept[number + 1] = torch.where(mask, block(kept[number][None])[0], kept[number + 1])
        expected.append(kept[-1])
    tiny.assert_same(run_with_patch_reuse(blocks, x, has_changed), torch.stack(expected), atol=1e-4)


def test_a_small_a_slow_and_a_dark_change_are_noticed():
    still = noise(1, 1, 3, 32, 32).repeat(1, 30, 1, 1, 1) // 2
    assert changed_patches(still, 16).sum() == 4
    small = still.clone()
    small[:, 5:, :, 2:7, 2:7] = 255
    assert changed_patches(small, 16)[0, 1:].nonzero().tolist() == [[4, 0]]
    assert changed_patches(small // 32, 16)[0, 5, 0]
    assert changed_patches(still + torch.arange(30, dtype=torch.uint8).view(-1, 1, 1, 1), 16)[0, 1:].any()


def test_a_still_clip_is_exact_and_no_clip_depends_on_its_batch(siglip):
    settings = {"backend": "cpu", "model.image_size": 48, "model.num_frames": 4}
    exact, fast = (freezeframe.load(siglip, {**settings, "eval.precision": name}).embedder for name in ("fp32", "fast"))
    clips = noise(3, 4, 3, 48, 48)
    clips[0] = clips[0, 0]
    clips[2, :, :, 8:] = clips[2, 0, :, 8:].clone()
    together = fast.encode_clips(clips).vector
    tiny.assert_same(together[:1], exact.encode_clips(clips[:1]).vector, atol=1e-5)
    tiny.assert_same(torch.cat([fast.encode_clips(clip).vector for clip in clips.split(1)]), together, atol=1e-5)
