"""Graders in several processes, and on Ray."""

import json
import socket
import sys
from pathlib import Path

import namespaces
import pytest
import recipes
from recipes import vouchrl

REWARDS = {"env.reward": ["rewards.py:varied", "rewards.py:logs"]}


def test_a_ray_cluster_grades_as_the_local_pool_does_while_workers_are_killed():
    with namespaces.hosts(1) as hosts:  # Ray listens on every interface
        command = hosts.command(0, sys.executable, Path(__file__).with_name("on_ray.py"))
        with namespaces.started([command]) as [script]:
            assert script.wait(400) == 0
    seen = json.loads(Path("seen.json").read_text())
    assert seen["ray"] == seen["local"] and seen["local"][0][:3] == [0, 0.25, 0.5]
    assert (seen["faults"], seen["nodes"]) == (1, 2) and "worker was lost" in seen["fatal"]
    if "lean" in seen:
        assert seen["lean on ray"] == seen["lean"] * 2 and seen["lean"][-1][0] == "rejected" and seen["lean faults"]
    assert seen["run"] == recipes.run(recipes.write(), out="local", set=REWARDS)["weights_sha256"]
    assert vouchrl("verify", "run", "--regrade")[0] == 0


def test_local_workers_train_as_one_does_and_their_number_may_change(no_pauses):
    one = recipes.run(recipes.write(), out="one", set={"env.reward": "rewards.py:varied"})
    settings = {"env.reward": "rewards.py:dies_once"}
    recipes.run(recipes.write(), out="many", set={**settings, "env.workers": 2}, stop_after_step=1)
    assert recipes.run(recipes.write(), out="many", set=settings)["weights_sha256"] == one["weights_sha256"]


@pytest.mark.parametrize(("address", "code", "cause"), [("{free}", 3, "cannot reach Ray"), ("head", 2, "HOST:PORT")])
def test_a_ray_address_that_leads_nowhere(address, code, cause):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = address.format(free=f"127.0.0.1:{unused.getsockname()[1]}")
        found, _, errors = recipes.train(recipes.write(), f'env.ray="{address}"')
    assert found == code and cause in errors and errors.count("\n") == 1
