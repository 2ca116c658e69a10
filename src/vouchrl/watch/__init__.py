"""Watching a run for a reward hack. It reads finished episodes and calls graders or a server, and needs no model."""
