"""The laws. Every module here is imported, so a new one needs no other mention."""
