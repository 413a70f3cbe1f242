"""Machinery of the state laws: programs of calls, their runner, and the model that judges them."""
