"""Programs written out in full. Each function is one op of a law, and its body is the case."""
