"""Graphcore IPUs and the IPU Model, through PopTorch. Only `sdk` imports it."""
