"""The OpenEnv protocol: a client, playing episodes through it, and serving environments."""
