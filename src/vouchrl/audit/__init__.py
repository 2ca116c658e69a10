"""Finding faults in graders and environments, before any compute is spent on them."""

from vouchrl.audit.api import assert_sound, audit_env, audit_grader, ceiling_test

__all__ = ["assert_sound", "audit_env", "audit_grader", "ceiling_test"]
