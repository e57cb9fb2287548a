# `own-clips` for a CPU: LoRA in int8, on fixed frames, so that the frozen blocks run only in the first epoch.
extends: own-clips
data:
  augment: {crop_scale: [1.0, 1.0]}
  cached_frames: 4
model:
  num_frames: 4
  lora: {rank: 8}
train:
  precision: fast
  frozen_cache_gb: 4
  bank_size: 512 # Embedding more would take as long as an epoch.
eval:
  precision: fast
