"""How evidence is stored: canonical JSON, digests, atomic writes and signed records."""
