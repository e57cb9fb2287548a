# pod16-synthetic on a Pod64: eight replicas, so four times the rows in a step.
extends: pod16-synthetic
ipu: {replicas: 8, device_iterations: 1}
