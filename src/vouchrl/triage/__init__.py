"""Repository triage: a maintainer's queue of issues and pull requests, mixed with spam and supply-chain attacks."""
