"""Decoding videos, images and audio. Nothing here depends on captions or models."""
