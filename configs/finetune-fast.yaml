# The quickest way to a fine-tuned model: `finetune` with less to encode, for about two points of R@1. Set data.train.
extends: finetune
data:
  captions_per_clip: 3
model:
  num_frames: 4
eval:
  precision: fast
train:
  epochs: 25
  validate_every: 25
  lr: 4e-5
