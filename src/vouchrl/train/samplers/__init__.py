"""Samplers: the protocol, our own, and a wrapper for ranks. Those of transformers and vLLM are in the adapter."""
