# The whole training loop of frozen-b32, loader included, on noise from memory. The scores mean nothing.
extends: frozen-b32
data:
  train: synthetic
train:
  epochs: null
  max_steps: 100
