"""Laws for PyTorch tensor subclasses, input recorders and offload engines."""
