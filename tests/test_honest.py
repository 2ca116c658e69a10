"""Honest runs never fail, on a verifier that rounds otherwise than their trainer did."""

import json
import os
import subprocess
import sys
from pathlib import Path

import honest
import twins


def test_fifty_honest_runs_with_other_threads_and_other_kernels(server):
    honest.save_models(folder := Path("runs").absolute())
    for seed in (seed for seed in honest.SEEDS if not honest.has_two_ranks(seed)):
        honest.train(folder, seed, server)
    twins.on_two_ranks(honest.__file__, "train", folder, server, *filter(honest.has_two_ranks, honest.SEEDS))
    command = [sys.executable, honest.__file__, "verify", folder, server, *map(str, honest.SEEDS)]
    elsewhere = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "ATEN_CPU_CAPABILITY": "default"}
    printed = subprocess.run(command, env=elsewhere, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(printed)
    results = [json.loads(line) for line in printed.splitlines() if line.startswith('{"seed"')]
    assert len(results) == 50 and [result for result in results if result["verdict"] == "fail"] == []
    assert all(result["verdict"] == "pass" for result in results if result["unseen"]["precision"] == "float32")
    assert sum(result["unseen"]["weights"] > 0 for result in results) > 40  # so the verifier did round otherwise
