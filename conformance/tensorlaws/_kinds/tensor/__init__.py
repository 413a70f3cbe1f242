"""Tensor subclasses: their adapter, their cases and their laws."""
