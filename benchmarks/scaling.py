"""The costs that docs/scaling.md is worked out from: of a ledger's tokens, and of hashing a checkpoint."""

import os
import random
import tempfile
import time
from pathlib import Path

from vouchrl import Episode
from vouchrl.evidence.files import file_digest
from vouchrl.runs.ledger import LedgerWriter, episode_row, read_steps, write_part
from vouchrl.runs.plans import Origin

PROMPT, COMPLETION, EPISODES, STEPS = 1024, 1024, 8, 50
START = Origin("", 0)


def episode(rng: random.Random) -> Episode:
    """With a vocabulary of 150,000, four characters a token, and float32's log-probabilities."""
    made = Episode(0, 0, 0, 0, prompt="word" * PROMPT, messages=[{"role": "assistant", "content": "word" * COMPLETION}])
    made.prompt_ids, made.completion_ids = ([rng.randrange(150_000) for _ in range(n)] for n in (PROMPT, COMPLETION))
    made.mask, made.logprobs = [1] * COMPLETION, [-rng.expovariate(1) for _ in range(COMPLETION)]
    return made


def main(folder: Path) -> None:
    episodes, ledger = [episode(random.Random(number)) for number in range(EPISODES)], LedgerWriter(folder, START)
    start = time.perf_counter()
    for step in range(1, STEPS + 1):
        part = write_part(folder, 0, [episode_row(one, step, []) for one in episodes])
        ledger.append({"step": step}, [part])
    written = time.perf_counter()
    assert sum(len(step.episodes) for step in read_steps(folder, START)) == EPISODES * STEPS
    read = time.perf_counter()
    print(f"an episode of {PROMPT} + {COMPLETION} tokens: {part['bytes'] / EPISODES / 1000:.0f} kB")
    print(f"a rank writes {EPISODES} of them in {1000 * (written - start) / STEPS:.0f} ms")
    print(f"one process reads a ledger at {part['bytes'] * STEPS / (read - written) / 1e6:.0f} MB/s")
    (folder / "shard").write_bytes(os.urandom(2**20) * 1024)
    start = time.perf_counter()
    file_digest(folder / "shard")
    print(f"one core hashes {2**30 / (time.perf_counter() - start) / 1e9:.2f} GB/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
