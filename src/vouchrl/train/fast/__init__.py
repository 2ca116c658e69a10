"""The fast path: each distinct token of a batch goes through the model once."""
