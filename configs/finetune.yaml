# The recommended start: trains linear heads on frozen SigLIP 2, on a laptop. Set data.train.
# The first run precomputes the features, and later runs take about a minute.
data:
  store: auto
  workers: 0 # Precomputed features need no decoding.
model:
  init: google/siglip2-base-patch16-224
  num_frames: 12 # With 4, encoding the clips is three times as fast, and R@1 about a point lower.
  heads: true
  head_bias: false
loss:
  temperature: 0.04
train:
  frames: 2 # Two of the stored frames, at random. Precomputed features cannot be cropped or flipped.
  freeze_video: all
  freeze_text: all
  centre_heads: 0.7
  precision: fp32
  batch_size: 64
  epochs: 100
  validate_every: 100 # A few validation clips choose among similar models by luck alone.
  lr: 3e-5
