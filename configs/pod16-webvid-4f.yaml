# Continues WebVid pretraining on a Pod16 with 4 frames. Set model.init=runs/pod16-webvid-2f.
extends: pod16-webvid-1f
train: {frames: 4, batch_size: 8, epochs: 1, lr: 1e-5, lr_new: null}
eval: {frames: 4}
