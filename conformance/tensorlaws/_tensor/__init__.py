"""The machinery under the laws for tensor subjects."""
