# Light heads over frozen SigLIP, for your clips on a laptop. The first run encodes them; later ones take a minute.
data:
  store: auto
  workers: 0 # Stored vectors need no decoding.
model:
  init: google/siglip-base-patch16-224
  num_frames: 4
  heads: true
loss:
  temperature: 0.02
train:
  frames: 2 # A random pair of the stored frames is the only augmentation that vectors allow.
  freeze_video: all
  freeze_text: all
  precision: fp32
  batch_size: 64
  epochs: 100
  validate_every: 25
  lr: 7e-5
