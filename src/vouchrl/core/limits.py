"""Default limits. They live here so that the command line can show them without importing the code that uses them."""

CALL_SECONDS = 20.0
"""The timeout for one call of an audited grader, or for one reply of an audited server."""
GRADER_MIB = 2048.0
AUDIT_SECONDS = 300.0
AUDIT_STEPS = 30_000
JUDGE_CALLS = 100
"""How many replies an audit sends to a grader that calls a model or a service, since each may be paid for."""

PROOF_SECONDS = 60.0
PROOF_HEARTBEATS = 400_000
PROOF_MIB = 2048
