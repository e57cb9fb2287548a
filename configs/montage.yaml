# Trains a tiny model with a reranker on generated clips of four scenes. Each caption describes only one scene.
extends: demo
data:
  train: montage
model:
  video: {depth: 3, position_std: 0.1, attention_gain: 1} # The captions do not describe motion.
  text: {position_std: 1} # Word order matters: "red on blue" differs from "blue on red".
  reranker: {text: tokens}
loss:
  temperature: 0.1
train:
  epochs: 28
  lr: 3e-3
eval:
  time_order: false
