# A tiny model with a reranker, on generated clips of four scenes in a row. Each caption fits only one of them.
extends: demo
data:
  train: montage
model:
  video: {depth: 3, position_std: 0.1, attention_gain: 1} # Motion does not matter here.
  text: {position_std: 1} # Word order does: red on blue is not blue on red.
  reranker: {text: tokens}
loss:
  temperature: 0.1
train:
  epochs: 28
  lr: 3e-3
eval:
  time_order: false
