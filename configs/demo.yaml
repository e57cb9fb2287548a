# A tiny model, from scratch, on generated clips of moving shapes. It downloads nothing.
threads: 1 # Its products are too small to share; the other cores decode.
data:
  train: shapes
  memory_frames: 8 # All that a clip has.
  workers: 1 # Each would decode its own copy.
  augment: {crop_scale: [0.9, 1.0], flip: false}
model:
  video: {width: 64, depth: 2, heads: 4, patch: 16, position_std: 1, attention_gain: 3}
  text: {width: 64, depth: 1, heads: 4, word_std: 1}
  embed_dim: 64
  image_size: 32
  num_frames: 4
  max_tokens: 16
loss:
  temperature: 0.03 # Low, so that the loss dwells on clips that differ in direction alone.
train:
  batch_size: 64
  epochs: 24
  validate_every: 4
  lr: 1e-3 # Higher, and some runs learn direction only near their end.
  warmup_steps: 40
eval:
  batch_size: 64
  time_order: true
