"""The OpenEnv wire: a client, episodes played over it, and serving."""
