"""What a cluster's fabric delivers: reading nccl-tests' output, running it, and a probe of our own."""

from vouchrl.fabric.api import probe
from vouchrl.fabric.judging import Terms
from vouchrl.fabric.launching import Job, Sweep

__all__ = ["Job", "Sweep", "Terms", "probe"]
