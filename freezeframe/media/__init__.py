"""From a file to frames. Knows nothing of captions or models."""
