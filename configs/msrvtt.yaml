# Trains frozen-b32 on MSR-VTT's 1k-A split, sized for one GPU. Set data.train to the data set's folder, in any layout.
# The best epoch is selected on held-out training videos. The 1,000 test pairs are scored once, at the end.
extends: frozen-b32
data:
  train: data/MSRVTT
  cut: jsfusion
  holdout: 500
train:
  batch_size: 64
  epochs: 50
  patience: 10
eval:
  batch_size: 64
