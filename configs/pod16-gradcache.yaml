# pod16-webvid-4f with GradCache: all 240 pairs of a step are each other's negatives, at half the throughput.
# No hardware has run it. Check yours with `freezeframe doctor`.
extends: pod16-webvid-4f
ipu: {device_iterations: 1}
train: {cache_embeddings: true}
