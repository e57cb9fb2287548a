# pod16-webvid-1f on a Pod64: eight replicas, so four times the rows in a step.
extends: pod16-webvid-1f
ipu: {replicas: 8, device_iterations: 1}
