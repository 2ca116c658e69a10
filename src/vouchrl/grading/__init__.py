"""Calling graders so that a crash, a hang or a NaN is a fault and never a score."""
