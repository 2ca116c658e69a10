"""Recipes on several ranks, and on several nodes."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import namespaces
import pytest
import recipes
import sealed
import servers
import twins
from recipes import vouchrl

pytestmark = pytest.mark.xdist_group("ranks")

GRADERS = """
import os
from pathlib import Path

def fails_on_one(completions, trainer_state, **_):
    return [float("nan" if os.environ["RANK"] == "1" and trainer_state.global_step == 2 else 0)] * len(completions)

def fails_at_step_5(completion_ids, trainer_state, **_):
    assert os.environ["RANK"] == "0" or trainer_state.global_step < 3 or Path("mended").exists()
    return [sum(ids) % 97 / 97 for ids in completion_ids]

def fails_once_on_one(completions, trainer_state, **_):
    if os.environ["RANK"] == "1" and trainer_state.max_steps and not (mark := Path("failed")).exists():
        mark.touch()
        raise OSError("a blip")
    return [0.0] * len(completions)
"""
SETTINGS = "max_steps = 5\nsteps_per_generation = 2\nper_device_train_batch_size = 3"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, server):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("VOUCHRL_KEY", str(folder / "key"))
        remote = recipes.write(f'url = "{server}/say"\neval_episodes = 0').rename("project/server.toml")
        data = recipes.write()
        data.write_text(
            data.read_text().replace("per_device_train_batch_size = 8\n", "").replace("max_steps = 2", SETTINGS)
        )
        Path("project/ranks.py").write_text(GRADERS)
        Path("project/one_sided.py").write_text("import os\nscore = {'0': print}[os.environ['RANK']]")
        assert twins.on_two_ranks(Path(__file__).with_name("two_ranks.py"), data, remote, check=False).returncode
    return folder


@pytest.fixture
def facts(runs, monkeypatch):
    monkeypatch.chdir(runs)
    return [json.loads(Path(f"facts-{rank}.json").read_text()) for rank in (0, 1)]


def test_stopped_and_resumed_equals_unbroken_and_replays(facts):
    assert sealed.outcome("stopped") == sealed.outcome("unbroken") and facts[0]["unbroken"] == facts[1]["unbroken"]
    assert vouchrl("verify", "stopped", "--replay", "all", "--regrade")[1]["verdict"] == "pass"
    assert vouchrl("report", "stopped")[0] == 0
    assert facts[0]["unbroken"]["checks"]["episodes"] == 5 * 2 * 3


def test_groups_that_span_ranks_are_refilled_and_rested(facts):
    assert sealed.outcome("refilled-in-two") == sealed.outcome("refilled")
    assert duckdb.sql("select max(\"group\") from 'refilled/ledger/episodes*.jsonl'").fetchall()[0][0] >= 6
    assert vouchrl("verify", "refilled-in-two", "--full")[1]["verdict"] == "pass"


def test_each_rank_writes_its_part_and_hashes_its_share(facts):
    counts = duckdb.sql("select count(*) from 'unbroken/ledger/episodes*.jsonl' group by filename").fetchall()
    assert counts == [(18,), (18,)] and Path("unbroken/checkpoint-5/rng_state_1.pth").exists()
    shares = [sum(name.endswith((".pt", ".pth", ".safetensors")) for name in own["hashed"]) for own in facts]
    assert min(shares) >= sum(shares) / 4
    shutil.copytree("unbroken", "damaged")
    Path("damaged/ledger/episodes-1.jsonl").write_text(
        Path("unbroken/ledger/episodes-1.jsonl").read_text().replace("1", "2", 1)
    )
    assert vouchrl("verify", "damaged")[1]["first_bad_step"] == 1
    assert recipes.api.discover_resume_checkpoint("damaged") is None


def test_held_out_scores_are_those_of_one_process(facts):
    alone = vouchrl(
        "eval", "project/recipe.toml", "--model", "unbroken", settings=["grpo.per_device_train_batch_size=4"]
    )[1]
    assert facts[0]["unbroken"]["eval"]["after"]["mean"] == pytest.approx(alone["mean"]) and alone["episodes"] == 10


def test_a_fault_on_one_rank_is_every_ranks(facts):
    assert facts[0]["faulty"] == facts[1]["faulty"] and facts[0]["faulty"]["exit_code"] == 3
    assert facts[0]["faulty"]["error"].startswith("rank 1: grader fails_on_one returned nan")
    assert facts[0]["unloadable"]["exit_code"] == 2 and "rank 1: cannot load" in facts[0]["unloadable"]["error"]
    assert vouchrl("verify", "faulty")[0] == 0 and sealed.events("faulty", "fault")[-1]["fatal"]
    assert ["a blip" in event["message"] for event in sealed.events("retried", "fault")] == [True]


def test_a_fault_on_one_rank_loses_no_finished_step(facts):
    assert facts[0]["sealed"] == ["checkpoint-3", "checkpoint-4"]
    assert facts[0]["interrupted"]["weights_sha256"] == facts[0]["unbroken"]["weights_sha256"]


def test_a_slow_fabric_stops_the_run(facts):
    assert facts[0]["slow"] == facts[1]["slow"] and "under the floor" in facts[0]["slow"]["error"]
    assert vouchrl("verify", "slow-probe")[0] == 0 and not Path("slow/plan.json").exists()


def test_a_group_may_span_ranks_and_generation_may_need_them_all(facts):
    assert facts[0]["lockstep"]["fast_paths"]["sampler"]["reason"] == "the weights are sharded"
    assert facts[0]["lockstep"]["eval"]["before"]["episodes"] == 3 and facts[0]["lockstep"]["checks"]["episodes"] == 32
    assert [vouchrl("verify", run, "--regrade")[1]["verdict"] for run in ("sparse", "lockstep")] == ["pass", "pass"]


def test_another_world_size_is_refused_by_name(facts):
    code, result, _ = recipes.train("project/recipe.toml", "grpo.per_device_train_batch_size=6", out="unbroken")
    assert code == 2 and "world_size was 2 and is now 1" in result["error"]


def test_a_rank_killed_during_a_save_and_accelerate_launch(facts):
    assert sorted(path.name for path in Path("killed").glob("checkpoint-*")) == ["checkpoint-2"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    flags = ["train", "project/recipe.toml", "--out", "killed", "--no-audit", "--json"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-m", *launch, "-m", "vouchrl", *flags],
        capture_output=True,
        text=True,
        env=environment,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["step"] == 5 and done.stderr.count("resuming from") == 1, done.stderr
    assert sealed.outcome("killed") == sealed.outcome("unbroken")
    assert vouchrl("verify", "killed", "--replay", "all")[1]["verdict"] == "pass"


def test_two_nodes_and_two_replicas_of_which_one_is_cut_off():
    def launched(out, *flags):
        commands = [
            namespaces.torchrun(hosts, node, 2, "train", recipe, "--out", out, "--no-audit", *flags) for node in (0, 1)
        ]
        return namespaces.started(commands)

    with namespaces.hosts(4) as hosts:
        serve = [hosts.command(n, f"SERVER_HOST={hosts.address(n)}", sys.executable, servers.__file__) for n in (2, 3)]
        with namespaces.started(serve, stdout=subprocess.PIPE, text=True) as replicas:
            urls = [f"http://{replica.stdout.readline().strip()}/say" for replica in replicas]
            recipe = recipes.write(f"url = {json.dumps(urls)}\neval_episodes = 0\ntimeout = 4")
            recipe.write_text(recipe.read_text().replace("max_steps = 2", "max_steps = 8"))
            with launched("whole", "--set", "probe.max_bytes=64K") as nodes:
                assert [node.wait(300) for node in nodes] == [0, 0]
            with launched("cut") as nodes:
                while not (steps := Path("cut/ledger/steps.jsonl")).exists() or steps.read_text().count("\n") < 2:
                    assert nodes[0].poll() is None
                    time.sleep(0.01)
                time.sleep(0.1)
                hosts.cut(2)
                assert [node.wait(300) for node in nodes] == [0, 0]
    assert sealed.outcome("cut") == sealed.outcome("whole") and not sealed.events("whole", "fault")
    assert any(hosts.address(2) in event["message"] for event in sealed.events("cut", "fault"))
    assert any("probes/1" in text for text in vouchrl("verify", "whole")[1]["checked"])


def test_a_generate_that_one_rank_wraps_is_recorded_and_the_run_replays(facts):
    assert '"sampling":{"own_sampler":false}' in Path("one-wrapped/ledger/steps.jsonl").read_text()
    assert vouchrl("verify", "one-wrapped", "--replay", "all")[1]["verdict"] == "pass"
