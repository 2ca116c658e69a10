"""A strict, fast verifier of Lean 4 proofs."""

from vouchrl.lean.pool import Verifier
from vouchrl.lean.remote import RayVerifier
from vouchrl.lean.reward import ProofReward, proof_reward
from vouchrl.lean.verdict import Verdict

__all__ = ["ProofReward", "RayVerifier", "Verdict", "Verifier", "proof_reward"]
