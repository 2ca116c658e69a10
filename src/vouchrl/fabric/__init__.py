"""What a cluster's fabric delivers: reading nccl-tests' output, running it, and a probe of our own."""

from vouchrl.fabric.api import probe
from vouchrl.fabric.launcher import Job, Sweep
from vouchrl.fabric.verdicts import Terms

__all__ = ["Job", "Sweep", "Terms", "probe"]
