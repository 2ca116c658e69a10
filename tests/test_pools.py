"""Graders in several processes, and on Ray."""

import json
import os
import signal
import socket
import sys
import threading
from contextlib import closing
from pathlib import Path

import namespaces
import pytest
import recipes
import sealed
import unruly
from recipes import vouchrl

from vouchrl import Fault
from vouchrl.grading.opening import open_function

REWARDS = {"env.reward": ["rewards.py:varied", "rewards.py:logs"]}


def test_a_ray_cluster_grades_as_the_local_pool_does_while_workers_are_killed():
    with namespaces.hosts(1) as hosts:  # Ray listens on every interface
        command = hosts.command(0, sys.executable, "-Xpreloaded", Path(__file__).with_name("on_ray.py"))
        with namespaces.started([command]) as [script]:
            assert script.wait(400) == 0
    seen = json.loads(Path("seen.json").read_text())
    assert seen["ray"] == seen["local"] and seen["local"][0][:3] == [0, 0.25, 0.5]
    assert (seen["faults"], seen["nodes"]) == (1, 2) and "worker was lost" in seen["fatal"]
    assert seen["unruly"]["scores"] > 50
    if "lean" in seen:
        assert seen["lean on ray"] == seen["lean"] * 2 and seen["lean"][-1][0] == "rejected" and seen["lean faults"]
    assert seen["run"] == recipes.run(recipes.write(), out="local", set=REWARDS)["weights_sha256"]
    assert vouchrl("verify", "run", "--regrade")[0] == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_every_score_of_an_unruly_grader_belongs_to_its_completion(workers, no_pauses):
    print(counts := unruly.check_pool(24, workers=workers))
    assert counts["scores"] > 50


def test_an_answer_to_an_interrupted_call_is_not_taken_for_the_next():
    Path("slow.py").write_text("import time\ndef score(completions, **_):\n    time.sleep(1)\n    return completions")
    with closing(open_function("slow.py:score")) as grader:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            grader(completions=[1])
        assert grader(completions=[2]) == [2]


def test_an_answer_that_is_sent_twice_is_refused():
    Path("twice.py").write_text(
        "from multiprocessing.connection import Connection\n"
        "def score(completions, **_):\n"
        "    Connection.send = lambda self, reply, send=Connection.send: (send(self, reply), send(self, reply))\n"
        "    return completions"
    )
    with closing(open_function("twice.py:score", retries=0)) as grader:
        assert grader(completions=[1]) == [1]
        with pytest.raises(Fault, match="not to this batch"):
            grader(completions=[2])
        assert grader(completions=[3]) == [3]


def forks(**keywords):
    if (child := os.fork()) == 0:
        raise ValueError("in the child")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    return sealed.varied(**keywords)


def test_the_fork_of_a_scripts_grader_does_not_train_on():
    sealed.train("run", forks, max_steps=2)
    sealed.train("plain", max_steps=2)
    assert sealed.outcome("run")[0] == sealed.outcome("plain")[0] and not sealed.events("run", "fault")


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
