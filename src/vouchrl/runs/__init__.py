"""A run's folder, without torch: its plan, ledger, log and sealed checkpoints."""
