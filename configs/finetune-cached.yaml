# Fine-tunes light heads on frozen SigLIP, on a laptop. Set data.train.
# The first run precomputes the features, and later runs take about a minute.
data:
  store: auto
  workers: 0 # Precomputed features need no decoding.
model:
  init: google/siglip-base-patch16-224
  num_frames: 4
  heads: true
loss:
  temperature: 0.02
train:
  frames: 2 # Two of the stored frames, at random. Precomputed features cannot be cropped or flipped.
  freeze_video: all
  freeze_text: all
  precision: fp32
  batch_size: 64
  epochs: 100
  validate_every: 25
  lr: 7e-5
