"""Tensors whose bytes are in chunks, and how ops run on them."""
