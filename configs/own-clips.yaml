# Fine-tunes SigLIP's top blocks on your clips: freezeframe train own-clips data.train=clips/captions.csv
data:
  augment: {crop_scale: [0.7, 1.0]}
model:
  init: google/siglip-base-patch16-224
  num_frames: 4
loss:
  temperature: 0.02
train:
  batch_size: 8
  epochs: 5
  lr: 1e-5
  freeze_video: 10
  freeze_text: 10
  validate_first: true # If fine-tuning does not help, the run keeps the zero-shot model.
  patience: 2
