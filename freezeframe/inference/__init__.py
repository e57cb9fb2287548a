"""Embedding with a trained model."""
