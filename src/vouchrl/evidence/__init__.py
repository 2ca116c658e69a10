"""What every system keeps its evidence in: canonical JSON, digests, atomic writes and signed records."""
