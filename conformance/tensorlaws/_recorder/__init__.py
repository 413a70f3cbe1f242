"""Machinery of the recorder laws: inputs to record, notes that compare them, and memory counts."""
