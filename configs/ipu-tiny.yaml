# Trains the demo model for 20 steps on two IPUs, as a first test of a pod. It is small enough for the IPU Model.
extends: demo
ipu:
  ipus: 2
  device_iterations: 2
data:
  train: {path: shapes, size: 96}
  val: {path: shapes, size: 32}
  test: {path: shapes, size: 32}
train:
  batch_size: 8
  accumulation: 3
  epochs: 5
  validate_every: 2
eval:
  batch_size: 4
  time_order: false
