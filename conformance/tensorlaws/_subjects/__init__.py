"""Adapters that describe a thing under test, one kind to a module."""
