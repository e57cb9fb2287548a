# pod16-msrvtt on a Pod64: eight replicas, so four times the rows in a step.
extends: pod16-msrvtt
ipu: {replicas: 8, device_iterations: 1}
