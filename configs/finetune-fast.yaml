# The quickest way to a fine-tuned model: `finetune` with less to encode, and with fixed settings. Set data.train.
extends: finetune
data:
  captions_per_clip: 1
  cached_frames: 1 # Linear heads learn nearly as much from a training clip's middle frame as from four.
model:
  num_frames: 4
  focus: false
train:
  frames: 1
  centre_heads: 0.8
  batch_size: 64
  epochs: 25
  lr: 4e-5
