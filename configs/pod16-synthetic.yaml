# Measures a Pod16's throughput on synthetic 4-frame clips, with `bench` or `train`. The retrieval scores mean nothing.
extends: pod16-webvid-4f
data:
  train: synthetic
  cut: null
train:
  epochs: null
  max_steps: 200
