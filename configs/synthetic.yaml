# Measures frozen-b32's training throughput, data loader included, on random frames. The retrieval scores mean nothing.
extends: frozen-b32
data:
  train: synthetic
train:
  epochs: null
  max_steps: 100
