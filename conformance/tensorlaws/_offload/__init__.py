"""Machinery of the offload laws: programs in plain torch, run with and without an engine."""
