"""What happens after a case has failed: shrinking, cause, blame, message and script."""
