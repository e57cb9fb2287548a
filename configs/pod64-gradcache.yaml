# pod16-gradcache on a Pod64: all 960 pairs of a step are each other's negatives.
extends: pod16-gradcache
ipu: {replicas: 8}
