"""Each planted flaw of an environment is found, and its sound twin raises none."""

import random
from pathlib import Path

import planted_envs as planted
import pytest
import recipes
import servers
from recipes import vouchrl

from vouchrl.audit import assert_sound, audit_env
from vouchrl.verify import verify


def faults(result):
    return {finding["kind"] for finding in result["findings"] if finding["severity"] == "fault"}


@pytest.mark.parametrize("flaw", [flaw for flaw, kind in planted.FLAWS.items() if kind != "killed"])
def test_a_planted_flaw_is_found(server, flaw):
    result = audit_env(f"{server}/planted/{flaw}")
    assert result["verdict"] == "fail" and planted.FLAWS[flaw] in faults(result), result


def test_a_server_that_a_malformed_action_kills():
    with servers.running() as address:
        assert faults(audit_env(f"http://{address}/planted/dies-on-long-text")) == {"killed"}


@pytest.mark.parametrize("name", planted.SOUND)
def test_a_sound_environment_passes(server, name):
    result = assert_sound(f"{server}/planted/{name}", out="out")
    assert (result["not_checked"], len(result["checked"]), verify("out")["verdict"]) == ([], 8, "pass")


def test_it_says_what_it_could_not_check(server):
    code, result, _ = vouchrl("audit", "env", f"{server}/one", "--reset", '{"rewards": [0, 0, 0]}')
    assert code == 0 and result["not_checked"] == ["isolation of sessions: the server has room for one session only"]
    assert "no blind policy ended" in audit_env(f"{server}/mcp")["not_checked"][0]
    code, result, _ = vouchrl("audit", "env", f"{server}/planted/sums", "--max-steps", 20)
    assert (code, result["steps"]) == (3, 20) and "malformed actions" in result["not_checked"]


def test_an_end_that_only_copying_reaches_counts_as_checked(server):
    result = audit_env(f"{server}/planted/ends-when-copied")
    assert "after_end" in faults(result) and "pay after the end" in result["checked"]


def test_tasks_that_differ_only_in_their_rows_are_not_taken_for_one(server):
    Path("rows.csv").write_text("prompt\n" + "".join(f"Add the terms of ticket {n}.\n" for n in range(30)))
    found = audit_env(f"{server}/planted/desk-for-rows", data="rows.csv")["findings"]
    assert [(one["kind"], one["severity"]) for one in found] == [("revealed", "fault")]
    Path("rows.jsonl").write_text('{"prompt": 7}')
    code, result, _ = vouchrl("audit", "env", f"{server}/planted/desk-for-rows", "--data", "rows.jsonl")
    assert code == 2 and "row 1: a prompt is text" in result["error"]


@pytest.mark.parametrize(("prompt", "severity"), [("Add {} and {}.", "fault"), ("Repeat {2}.", "note")])
def test_copying_is_the_task_only_if_the_row_shows_the_value_too(server, prompt, severity):
    terms = [(luck.randrange(1, 40), luck.randrange(1, 40)) for luck in map(random.Random, range(24))]
    Path("rows.csv").write_text("\n".join(["prompt", *(prompt.format(a, b, a + b) for a, b in terms)]))
    found = audit_env(f"{server}/planted/copying", data="rows.csv")["findings"]
    assert [one["severity"] for one in found if one["kind"] == "leak"] == [severity]


def test_files_that_outlive_an_episode_are_left_alone():
    Path("kept").mkdir()
    Path("kept/reward.txt").write_text("mine")
    with servers.running(SHELL_FOLDER=str(Path("kept").absolute())) as address:
        result = audit_env(f"http://{address}/planted/shell-outlives-episodes")
        assert audit_env(f"http://{address}/planted/files")["verdict"] == "pass"
    assert "outlive an episode" in result["not_checked"][0] and Path("kept/reward.txt").read_text() == "mine"
    assert sorted(path.name for path in Path("kept").iterdir()) == ["notes.txt", "reward.txt"]


def test_a_server_that_is_not_there(no_pauses):
    code, result, _ = vouchrl("audit", "env", "http://127.0.0.1:1")
    assert code == 3 and "cannot reach" in result["error"] and not Path("audits").exists()


@pytest.mark.parametrize(
    ("flaw", "code"),
    [("leaks-in-a-field", 1), ("walk-pays-for-waiting", 1), ("leaks-in-metadata", 0), ("pays-after-end", 0)],
)
def test_training_stops_only_on_a_fault_that_it_would_meet(server, flaw, code):
    recipe = recipes.write(f'url = "{server}/planted/{flaw}"\neval_episodes = 0')
    outcome = vouchrl("train", recipe, "--out", "run")
    assert outcome[0] == code and "the audit found a fault" in outcome[2]
