"""Offload engines: the adapter, and the laws for one process and for several ranks."""
