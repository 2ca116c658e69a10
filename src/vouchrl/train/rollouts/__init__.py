"""Rollouts: tasks and a sampler go in, and finished, scored episodes come out."""
