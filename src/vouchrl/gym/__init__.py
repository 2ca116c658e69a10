"""Environments on servers: clients for OpenEnv and NeMo Gym, playing episodes through them, and serving our own."""
