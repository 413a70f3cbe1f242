"""State holders: objects that own a tensor, called their payload, and a state."""
