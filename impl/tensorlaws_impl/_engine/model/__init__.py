"""Takes the tensors of a model into chunks, and gives them back."""
