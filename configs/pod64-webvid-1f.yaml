# pod16-webvid-1f on a Pod64: eight replicas, so the global batch size is four times as large.
extends: pod16-webvid-1f
ipu: {replicas: 8, device_iterations: 1}
