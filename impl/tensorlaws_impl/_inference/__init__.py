"""The machinery behind InferenceParameter."""
