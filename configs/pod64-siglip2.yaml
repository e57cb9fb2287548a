# pod16-siglip2 on a Pod64: eight replicas, so the global batch size is four times as large.
extends: pod16-siglip2
ipu: {replicas: 8, device_iterations: 1}
