"""The reference components as subjects, adapted through their public names alone."""
