"""What cases are made of: tensors in any layout, and calls of ops."""
