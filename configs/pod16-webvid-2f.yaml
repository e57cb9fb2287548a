# The same at 2 frames. Carry on from the run before with model.init=runs/pod16-webvid-1f.
extends: pod16-webvid-1f
train: {frames: 2, batch_size: 14, epochs: 1, lr: 3e-5, lr_new: null}
eval: {frames: 2}
