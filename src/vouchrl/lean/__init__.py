"""A strict, fast verifier of Lean 4 proofs."""

from vouchrl.lean.pool import Verifier
from vouchrl.lean.reward import ProofReward, proof_reward
from vouchrl.lean.verdict import Verdict

__all__ = ["ProofReward", "Verdict", "Verifier", "proof_reward"]
