"""Towers, the dual encoder, losses and weight import. Tensors in, tensors out."""
