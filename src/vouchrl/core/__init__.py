"""The vocabulary that every other package shares. It needs only the standard library."""
