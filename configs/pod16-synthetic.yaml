# The throughput of a Pod16 at 4 frames, with `bench` or through the whole loop. The scores mean nothing.
extends: pod16-webvid-4f
data:
  train: synthetic
  cut: null
train:
  epochs: null
  max_steps: 200
