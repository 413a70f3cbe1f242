"""The laws for tensor subclasses, one topic to a module."""
