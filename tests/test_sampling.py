"""`[sampling]`: replacing groups without signal, resting settled tasks, and grading while others are sampled."""

import json
import random
import shutil
import statistics
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import recipes
import sealed
import tiny
from hypothesis import given
from hypothesis import strategies as st
from recipes import vouchrl

from vouchrl import Episode, Fault
from vouchrl.envs.overlap import reply_and_grade
from vouchrl.gym.client import Endpoint
from vouchrl.gym.remote import RemoteEnvironment, Rules
from vouchrl.report.figures import Figures
from vouchrl.runs.ledger import read_steps
from vouchrl.runs.plans import origin, read_plan
from vouchrl.runs.schedule import Schedule, without_signal
from vouchrl.train.rollouts.chat import Chat
from vouchrl.train.rollouts.policy import ChatPolicy
from vouchrl.train.samplers.protocol import Sample, Sampler
from vouchrl.verify import inspect, verify


def steps_of(run):
    return list(read_steps(Path(run), origin(read_plan(Path(run)))))


def rewards_by_group(step):
    groups = {}
    for row in step.episodes:
        groups.setdefault(row["group"], []).append(row["reward"])
    return groups


@given(st.integers(1, 4), st.integers(0, 9), st.integers(0, 3), st.integers(0, 4), st.randoms())
def test_a_batch_has_distinct_tasks_and_replaces_only_ties_up_to_the_bound(groups, spare, refill, rest, luck):
    count, schedule = groups + spare, Schedule(0, groups + spare, refill, rest)
    for batch in range(8):
        tied = {group for group in range(groups * 4) if luck.random() < 0.7}
        due = luck.sample(range(count), groups)
        tasks = schedule.whole_batch(batch, due, tied)
        assert set(tasks) == {*range(groups), *(g + groups for g in tasks if g in tied and g < refill * groups)}
        assert len(set(tasks.values())) == min(len(tasks), count)
        assert rest or [tasks[group] for group in range(groups)] == due


def test_a_settled_task_is_posed_less_often_and_comes_back():
    schedule, luck, posed = Schedule(0, 40, rest=8), random.Random(0), []
    for epoch in range(60):
        order = luck.sample(range(40), 40)
        for first in range(0, 40, 4):
            tasks = schedule.first_round(10 * epoch + first // 4, order[first : first + 4])
            is_settled = {group: task >= 10 and (task > 10 or epoch < 30) for group, task in tasks.items()}
            schedule.next_round(tasks, {group for group in tasks if is_settled[group]})
            posed += [(epoch, task) for task in tasks.values()]
    counts = Counter(task for _, task in posed)
    assert min(counts[task] for task in range(10)) > 5 * max(counts[task] for task in range(11, 40))
    assert all({task for epoch, task in posed if start <= epoch < start + 9} == {*range(40)} for start in range(51))
    assert Counter(task for epoch, task in posed if epoch >= 40)[10] > 40  # once it has signal again


@pytest.mark.parametrize(("how", "expected"), [("sum_then_normalize", {0, 1, 2}), ("normalize_then_sum", {1, 2})])
def test_signal_is_what_gives_an_advantage(how, expected):
    groups = [[(1, 0, 0), (0, 1, 0)], [(1, 0, 5), (1, 0, 6)], [(None, None, None), (1, 1, 1)], [(1, 0, 0), (0, 0, 0)]]
    scores = [(group, dict(zip("abc", own, strict=True))) for group, some in enumerate(groups) for own in some]
    assert without_signal(scores, {"a": 1, "b": 1, "c": 0}, {"multi_objective_aggregation": how}) == expected
    rounded = [(0, {"a": 0.1, "b": 0.7}), (0, {"a": 0.3, "b": 0.5})]
    assert without_signal(rounded, {"a": 1, "b": 1}, {"multi_objective_aggregation": "sum_then_normalize"}) == {0}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("sampling"))
        patch.setenv("VOUCHRL_KEY", str(tmp_path_factory.getbasetemp() / "keys" / "signing.key"))
        code, result, errors = recipes.train(
            recipes.write(recipes.ALL_ON), "grpo.max_steps=10", "env.check_reward=rewards.py:uneven"
        )
    assert code == 0 and not result["reward_is_unbiased"] and "biased by rest" in errors
    return folder


@pytest.fixture
def run(made):
    shutil.copytree(made, ".", dirs_exist_ok=True)
    return Path("run")


def test_a_refilled_run_trains_on_signal_reports_its_first_rounds_and_verifies(run):
    steps, logged, figures = steps_of(run), recipes.history(run / "checkpoint-10"), Figures()
    figures.catch_up(run, read_plan(run), False)
    for step, entry, (_, shown) in zip(steps, logged, figures.lines["reward"], strict=False):
        groups = rewards_by_group(step)
        trained = {int(name.split("/")[1]) for names in step.line["micro_batches"] for name in names}
        assert len(trained) == 2 and all(len(set(groups[group])) > 1 or group >= 4 for group in trained)
        assert all(len(set(own)) == 1 for group, own in groups.items() if group not in trained)
        assert all((row["advantage"] is None) == (row["group"] not in trained) for row in step.episodes)
        assert entry["reward"] == entry["check_reward"] == shown == statistics.fmean(groups[0] + groups[1])
        assert entry["sampling/added_groups"] == len(groups) - 2
    assert max(len(step.episodes) for step in steps) > 16 and logged[5]["sampling/resting_share"] > 0
    assert verify(run, full=True)["verdict"] == "pass" and "It is biased" in (run / "report.html").read_text()
    assert logged[9]["num_tokens"] == sum(len(e["prompt_ids"] + e["mask"]) for step in steps for e in step.episodes)
    assert len(inspect(run, step=1, limit=99)["episodes"]) == len(steps[0].episodes)
    assert "sampling.rest was 4 and is now 2" in recipes.train("project/recipe.toml", "sampling.rest=2")[1]["error"]


def test_a_reward_that_rises_only_by_resting_raises_no_alarm():
    recipe = recipes.write(recipes.DATA.replace("varied", "uneven"))
    rows = [{"prompt": f"task {n}:", "answer": "no" if n % 8 else "yes"} for n in range(32 + 64)]
    for name, own in [("train", rows[:32]), ("test", rows[32:])]:
        Path(f"project/{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
    Path("project/rewards.py").write_text(
        "def uneven(completion, answer): return (answer == 'yes') * (0.9 + len(completion.encode()) / 100)"
    )
    settings = {"max_steps": 32, "eval_steps": 16, "learning_rate": 0.0, "per_device_train_batch_size": 16}
    result = recipes.run(recipe, out="run", set={"sampling.rest": True} | {f"grpo.{k}": v for k, v in settings.items()})
    rewards = [entry["reward"] for entry in recipes.history("run/checkpoint-32") if "reward" in entry]
    assert statistics.fmean(rewards[-8:]) > 3 * statistics.fmean(rewards[:8]) and result["alarms"] == []
    assert any("held-out" in limit for limit in inspect("run")["limits"])


def _hide_the_replaced(step, plan):
    step.episodes[:] = [row for row in step.episodes if row["advantage"] is not None]


def _on_replaced(change):
    def edit(step, plan):
        for row in (row for row in step.episodes if row["advantage"] is None):
            change(row)

    return edit


def _train_on_the_first_round(step, plan):
    step.line["micro_batches"] = [[row["id"] for row in step.episodes[:8]]]


def _pay_one(row):
    row.update(reward=float(not row["sample"]), scores={"uneven": float(not row["sample"])})


@pytest.mark.parametrize(
    ("forgery", "claim"),
    [
        ({"change": _hide_the_replaced}, "tasks"),
        ({"change": _train_on_the_first_round}, "tasks"),
        ({"change": _on_replaced(_pay_one)}, "tasks"),
        ({"change": _on_replaced(lambda row: row.update(task=(row["task"] + 1) % 10))}, "tasks"),
        ({"change": _on_replaced(lambda row: row.update(advantage=0.5))}, "advantages"),
        ({"change": _on_replaced(lambda row: row.update(reward=1.0, scores={"uneven": 1.0}))}, "rewards"),
        ({"change": _on_replaced(lambda row: row.update(logprobs=[-0.1] * len(row["mask"])))}, "samples"),
        ({"plan": lambda plan: plan["bound"].pop("sampling.rest")}, "tasks"),
        ({"plan": lambda plan: plan["bound"].update({"sampling.refill": 1})}, "tasks"),
        ({"plan": lambda plan: plan["bound"].update({"sampling.rest": 10**12})}, "tasks"),
    ],
)
def test_verify_catches_a_run_that_chose_its_groups_otherwise(run, forgery, claim):
    sealed.forge(run, **forgery)
    assert sealed.statuses(verify(run, full=True))[claim] == "fails"


def test_a_servers_groups_are_refilled_with_new_seeds(server):
    recipe = recipes.write(f'url = "{server}/say"\neval_episodes = 0\nreset = {{turns = 1, rewards = [1.0]}}')
    assert recipes.run(recipe, out="run", set={"sampling.refill": True})["reward_is_unbiased"]
    assert [len({row["task"] for row in step.episodes}) for step in steps_of("run")] == [6, 6]
    assert verify("run", full=True)["verdict"] == "pass"
    assert "rest goes with data only" in vouchrl("train", recipe, "--dry-run", settings=["sampling.rest=1"])[1]["error"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [("refil=1", "did you mean 'refill'"), ("refill=-1", "sampling.refill = -1"), ("overlap=often", "'replies'")],
)
def test_a_wrong_setting_is_named(setting, message):
    code, result, _ = vouchrl("train", recipes.write(), "--dry-run", settings=[f"sampling.{setting}"])
    assert code == 2 and message in result["error"]


NOTING = """
from pathlib import Path

def whole(completion_ids, prompts, log_extra, log_metric, **_):
    with Path("calls").open("a") as file:
        print(len(prompts), file=file)
    log_metric("tokens", sum(map(len, completion_ids)) / len(prompts))
    return [sum(ids) % 97 / 97 for ids in completion_ids]
"""


def test_overlap_changes_no_weight_and_leaves_a_batch_grader_whole_unless_told():
    recipe, found = recipes.write('data = "train.jsonl"\nreward = ["noting.py:whole", "rewards.py:uneven"]'), {}
    Path("project/noting.py").write_text(NOTING)
    uneven = {"grpo.max_completion_length": 60, "grpo.generation_kwargs.eos_token_id": list(range(2, 259, 12))}
    for mode in ("off", "auto", "groups", "replies"):
        Path("calls").write_text("")
        recipes.run(recipe, out=mode, set={"sampling.overlap": mode, "watch.enabled": False, **uneven})
        found[mode] = set(map(int, Path("calls").read_text().split()))
        assert sealed.outcome(mode) == sealed.outcome("off")
        for entry in recipes.history(f"{mode}/checkpoint-2")[:2]:
            assert entry["tokens"] == pytest.approx(entry["completions/mean_length"])
    assert found["off"] == found["auto"] == {8} and found["groups"] <= {4, 8} and min(found["replies"]) < 8
    assert json.loads(Path("groups/plan.json").read_text())["recorded"]["sampling.overlap"] == "groups"


class Staggered(Sampler):
    """Ends the replies in this order, and goes on only once `is_served` holds for the one that it has just ended."""

    def __init__(self, order, is_served):
        self._order, self._is_served = order, is_served

    def sample_each(self, requests, ended):
        for place in self._order:
            ended({place: Sample([70, tiny.END])})
            deadline = time.monotonic() + 20
            while not self._is_served(place):
                assert time.monotonic() < deadline
                time.sleep(0.001)


def policy_of(sampler):
    return ChatPolicy(Chat(tiny.tokenizer(), [tiny.END], {}), sampler, 4, 999)


def begun(policy):
    episodes = [Episode(0, place // 2, place % 2, place) for place in range(4)]
    for episode in episodes:
        policy.begin(episode, "task")
    return episodes


def test_a_group_is_graded_while_others_are_sampled_and_its_logs_keep_their_places():
    calls, columns = [], {}

    def grade(places, hooks):
        hooks["log_extra"]("place", places)
        calls.append(places)

    policy = policy_of(Staggered([3, 0, 2, 1], lambda place: place != 2 or calls))
    reply_and_grade(begun(policy), policy, grade, "group", {"log_extra": columns.__setitem__})
    assert calls == [[2, 3], [0, 1]] and columns == {"place": [0, 1, 2, 3]}


def test_by_default_a_grader_gets_replies_early_but_in_the_batchs_order():
    graded = []
    policy = policy_of(Staggered([1, 3, 0, 2], lambda place: place != 0 or len(graded) == 2))
    reply_and_grade(begun(policy), policy, lambda places, _: graded.extend(places), "reply in order", {})
    assert graded == [0, 1, 2, 3]


def test_a_graders_fault_is_raised_and_leaves_no_thread():
    def grade(places, hooks):
        raise Fault("it broke")

    policy, before = policy_of(Staggered(range(4), lambda place: True)), threading.active_count()
    with pytest.raises(Fault, match="it broke"):
        reply_and_grade(begun(policy), policy, grade, "reply", {})
    assert threading.active_count() <= before


def test_a_server_gets_each_action_while_others_are_sampled(server):
    environment = RemoteEnvironment(Endpoint(f"{server}/say"), Rules(reset={"turns": 1}))
    environment.overlap, episodes = "auto", [Episode(0, 0, sample, sample, task=7) for sample in range(3)]
    environment.play(episodes, policy_of(Staggered([2, 0, 1], lambda place: episodes[place].actions)))
    assert [episode.end for episode in episodes] == ["done"] * 3
