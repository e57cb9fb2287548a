# frozen-b32 on MSR-VTT's 1k-A split, sized for one GPU. Point data.train at the data set, in any layout.
# Training videos that are held out choose the best epoch; the 1,000 test pairs are scored once, at the end.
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
