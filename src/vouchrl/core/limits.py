"""Default limits, which the commands show without importing the systems that keep them."""

CALL_SECONDS = 20.0
"""For one call of an audited grader, or one answer of an audited server."""
GRADER_MIB = 2048.0
AUDIT_SECONDS = 300.0
AUDIT_STEPS = 30_000

PROOF_SECONDS = 60.0
PROOF_MIB = 2048
