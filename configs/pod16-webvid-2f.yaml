# Continues WebVid pretraining on a Pod16 with 2 frames. Set model.init=runs/pod16-webvid-1f.
extends: pod16-webvid-1f
train: {frames: 2, batch_size: 14, epochs: 1, lr: 3e-5, lr_new: null}
eval: {frames: 2}
