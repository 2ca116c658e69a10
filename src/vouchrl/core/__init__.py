"""The types and utilities that every other package shares."""
