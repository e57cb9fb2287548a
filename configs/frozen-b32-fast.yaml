# frozen-b32 with less arithmetic in each step, at the same 4 frames of 224 pixels. Set data.train.
extends: frozen-b32
train:
  drop_patches: 0.5
  freeze_text: 3
