"""Recorders: objects that store the inputs of a call, and rebuild them later."""
