# Fine-tunes on MSR-VTT's 1k-A split with 4 frames, on a Pod16. Set model.init to a WebVid run.
extends: pod16-webvid-4f
data:
  train: data/MSRVTT
  cut: jsfusion
  holdout: 500
model:
  max_tokens: 36
train:
  epochs: 100
  samples_per_epoch: null
  lr: 3e-5
  warmup_steps: 100
  patience: 10
