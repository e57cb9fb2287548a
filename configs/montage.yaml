# The demo's model with a reranker, on generated clips of four scenes in a row. Each caption fits only one of them.
extends: demo
data:
  train: montage
model:
  reranker: {}
eval:
  time_order: false
