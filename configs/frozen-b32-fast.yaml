# frozen-b32 with patch dropout and a partly frozen text backbone, still on 4 frames of 224 pixels. Set data.train.
extends: frozen-b32
train:
  drop_patches: 0.5
  freeze_text: 3
