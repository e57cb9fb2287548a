# frozen-b32 on WebVid at one frame, on a Pod16: two replicas of 8 IPUs. The other pod recipes extend it.
extends: webvid
ipu:
  ipus: 8
  replicas: 2
  device_iterations: 4
  weights: fp16
  partials: fp16
  memory_proportion: 0.2
  optimizer_state: off-chip
  loader: async-rebatched
data:
  workers: 32
loss:
  temperature: 0.07
  learn_temperature: true
train:
  frames: 1
  batch_size: 32
  accumulation: 15 # The least that a pipeline of 8 stages takes.
  epochs: 8
  lr: 5e-5
  warmup_steps: 400
  checkpoint_every: 400
eval:
  frames: 1
  batch_size: 8
