"""Running laws: pytest in the user's process, the subject in a worker of its own."""
