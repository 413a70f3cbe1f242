"""Runs any optimizer on the host."""
