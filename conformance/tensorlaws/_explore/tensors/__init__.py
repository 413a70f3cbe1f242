"""Whole programs for tensor subjects."""
