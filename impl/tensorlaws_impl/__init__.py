"""Reference components that behave as plain PyTorch does."""
