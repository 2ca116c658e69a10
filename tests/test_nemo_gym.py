"""Training on NeMo Gym's resources servers, and auditing them."""

import json
import os
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import nemo_servers
import pytest
import recipes
import scripted
from recipes import assert_stopped_by_fault, train, vouchrl
from scripted import NO_LOGPROBS, played
from trl import chat_template_utils as templates

from vouchrl import Fault
from vouchrl.gym import nemo_rows
from vouchrl.gym.nemo import NemoEnvironment
from vouchrl.gym.nemo_client import NemoEndpoint
from vouchrl.gym.rows import Rows
from vouchrl.gym.rules import Rules

ROOT = Path(__file__).parents[1]
NEMO_PYTHON = ROOT / ".venv/nemo/bin/python"

pytestmark = pytest.mark.usefixtures("no_pauses")


@pytest.fixture(autouse=True)
def _quick_pulse(monkeypatch):
    monkeypatch.setattr("vouchrl.gym.nemo_client.PULSE_SECONDS", 0.1)


@pytest.fixture(scope="module")
def counter():
    with nemo_servers.running() as url:
        yield url


@contextmanager
def real(name):
    """The URL and the example tasks of a server from the package `nemo-gym`."""
    if not NEMO_PYTHON.exists() and not os.environ.get("CI"):
        pytest.skip("run `make .venv/nemo/installed` for NeMo Gym's own servers")
    command, own = [NEMO_PYTHON, ROOT / "examples/nemo_gym/serve.py", name], os.environ | {"PYTHONPATH": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=own) as process:
        try:
            yield process.stdout.readline().strip(), process.stdout.readline().strip()
        finally:
            process.kill()


def row(text="Count to 7.", tools=nemo_servers.TOOLS, **columns):
    return {"responses_create_params": {"input": text, "tools": tools}, "expected": 7, **columns}


def opened(url, *rows, **rules):
    return NemoEnvironment(NemoEndpoint(url), Rules(**rules), Rows(rows or [row()]))


def write(url, rows, env=""):
    recipe = recipes.write(f'nemo_gym = "{url}"\ndata = "tasks.jsonl"\n{env}')
    (recipe.parent / "tasks.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    return recipe


def test_a_real_server_with_tools_trains_resumes_and_regrades(monkeypatch):
    scripted.in_training(monkeypatch, "get_weather(Paris)", "get_weather(3.5)", "It rains.")
    with real("example_tool_call_multireward") as (url, data):
        recipe = recipes.write(f'nemo_gym = "{url}"\ndata = "{data}"\nmax_turns = 1{NO_LOGPROBS}')
        assert vouchrl("train", recipe, "--out", "run", "--stop-after-step", 1)[1]["audit"]["verdict"] == "pass"
        assert train(recipe)[1]["step"] == 2 and vouchrl("verify", "run", "--regrade")[0] == 0
    good, bad, plain = map(json.loads, Path("run/ledger/episodes.jsonl").read_text().splitlines()[:3])
    assert good["scores"]["schema_valid"] == good["scores"]["format"] == 1
    assert good["reward"] == good["scores"]["env"] == 2 + good["scores"]["correctness"]
    assert (bad["reward"], bad["actions"], plain["reward"], plain["end"]) == (0, [None], 0, "reply")
    assert vouchrl("verify", "run", "--regrade")[0] == 3


def test_a_real_server_keeps_each_episodes_state():
    with real("example_session_state_mgmt") as (url, data):
        environment = opened(url, *map(json.loads, Path(data).read_text().splitlines()))
        replies = ["increment_counter(1)", "increment_counter(2)", "get_counter_value()", "6"]
        first, again, other = played(environment, *replies, tasks=[0, 0, 1])
    assert first.told[-1] == again.told[-1] == '{"count":6}'
    assert [one.scores["env"] for one in (first, again, other)] == [1, 1, 0]


def test_several_calls_in_a_reply_and_one_that_is_not_run(counter, caplog):
    both = "\n".join(f'<tool_call>\n{{"name": "add", "arguments": {{"count": {n}}}}}\n</tool_call>' for n in (3, 4))
    [episode] = played(opened(counter), both, "Done.", template=templates.qwen2_5_chat_template)
    assert episode.told == ['{"count":3}\n{"count":7}'] and "<tools>" in episode.opening
    assert episode.scores == {"env": 1, "right": 1, "items": 5, "invalid_actions": 0}
    [episode] = played(opened(counter), "unserved(1)")
    assert (episode.end, episode.scores["items"]) == ("reply", 2) and "does not run every tool" in caplog.text


def test_a_session_outlasts_a_long_generation_and_not_a_restart(caplog):
    with ExitStack() as stack:
        environment = opened(url := stack.enter_context(nemo_servers.running()))
        pauses = [0, 1.5]
        played(environment, "add(7)", "Done.", before_turn=lambda: time.sleep(pauses.pop()))
        assert not caplog.text
        turns = []

        def restart():
            turns.append(None)
            if len(turns) == 2:
                stack.close()
                stack.enter_context(nemo_servers.running(url.rpartition(":")[2]))

        [episode] = played(environment, "add(3)", "add(4)", "Done.", before_turn=restart)
    assert episode.told == ['{"count":3}', '{"count":7}'] and episode.scores["env"] == 1
    assert "dropped the connection" in caplog.text


@pytest.mark.parametrize(
    ("at", "trouble", "message"),
    [
        ("add", "die", "cannot reach"),
        ("add", "hang", "did not answer /add"),
        ("add", "raise", "failed in the tool add: HTTP 500"),
        ("add", 503, "failed in the tool add: HTTP 503"),
        ("verify", "hang", "did not answer /verify"),
        ("verify", "raise", "answered /verify with HTTP 500"),
        ("verify", {"mask_sample": True, "failure_reason": "no judge"}, "masked the sample: no judge"),
        ("verify", {"instance_config": {"mask_sample": True}}, "masked the sample"),
        ("verify", {"reward": None}, "paid None as its reward"),
    ],
)
def test_a_failing_server_yields_no_example(counter, losses, monkeypatch, at, trouble, message):
    scripted.in_training(monkeypatch, "add(7)", "No.")
    with ExitStack() as stack:
        url = stack.enter_context(nemo_servers.running()) if trouble == "die" else counter
        limits = f"max_turns = 1\nretries = 1\nreconnect_timeout = 1\ntimeout = {1 if trouble == 'hang' else 20}"
        assert_stopped_by_fault(
            train(write(url, [row(at=at, trouble=trouble)] * 2, limits + NO_LOGPROBS)), losses, message
        )


def test_a_restart_is_noticed_after_a_tools_exception_too(monkeypatch):
    monkeypatch.setattr("vouchrl.gym.nemo_client.PULSE_SECONDS", 60)
    with nemo_servers.running() as url:
        (session := NemoEndpoint(url).open()).reset(**row(at="add", trouble="raise"))
        assert session.step({"tool_name": "add", "arguments": {"count": 7}}).observation["error"]
    with nemo_servers.running(url.rpartition(":")[2]), closing(session), pytest.raises(Fault, match="dropped"):
        session.step({"output": []})


def test_a_models_own_run_passes_every_check(counter):
    assert "2 weights for 4 rewards" in train(write(counter, [row()] * 2), "grpo.reward_weights=[0, 1]")[1]["error"]
    recipe = write(counter, [row(f"Task {n}.", [], expected="e") for n in range(4)], 'reward = "rewards.py:varied"')
    assert train(recipe, "grpo.reward_weights=[1, 0.5]")[1]["has_signal"]
    plan = json.loads(Path("run/plan.json").read_text())
    weights = dict(zip(plan["env"]["rewards"], plan["grpo"]["reward_weights"], strict=True))
    assert weights == {"env": 1, "right": 0, "items": 0, "varied": 0.5, "invalid_actions": 1}
    code, result, _ = vouchrl("verify", "run", "--full")
    assert code == 0, result["claims"]
    assert vouchrl("eval", recipe)[1]["trained_on"] == 4


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "Count."}] * 2, "HTTP 422: expected: Field required; is this the server's own data?"),
        ([row(), {"expected": 1}], "row 2: it has no responses_create_params.input"),
        ([row(tools=[{"function": "add"}])], "row 1: each of its tools has to be a function"),
        ([row(tools=[{"name": "verify"}])], "row 1: its tool 'verify' has the name of one of the server's own routes"),
        ([row([{"role": "user", "content": [{"type": "input_image"}]}])], "row 1: its input has an image"),
    ],
)
def test_rows_that_cannot_be_played_are_refused(counter, rows, message):
    code, result, _ = train(write(counter, rows))
    assert code == 2 and message in result["error"]


def test_rows_may_be_a_spreadsheet_of_prompts(counter):
    Path("tasks.csv").write_text("Our tasks\n\nPrompt;expected\nSay 1.;1\nSay 2.;2\n")
    result = vouchrl("audit", "env", counter, "--nemo-gym", "--data", "tasks.csv", "--max-steps", 10)[1]
    assert (result["answer_column"], result["tasks"]) == ("expected", 2)


def test_the_responses_api_becomes_messages():
    items = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "input_text", "text": "Add 1."}]},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "name": "add", "arguments": '{"count": 1}'},
        {"type": "function_call_output", "output": "1"},
    ]
    assert [tuple(message.values()) for message in nemo_rows.messages_of(row(items))] == [
        ("system", "Be brief."),
        ("user", "Add 1."),
        ("assistant", '{"tool_name": "add", "arguments": {"count": 1}}'),
        ("user", "1"),
    ]
    assert nemo_rows.prompt_of("Now: {observation}", row()) == [{"role": "user", "content": "Now: Count to 7."}]


def test_the_audit_finds_a_verifier_that_takes_any_mention(counter):
    rows = [row(f"What is {n} + {n}?", [], expected=str(2 * n)) for n in range(20, 30)]
    data = write(counter, rows).parent / "tasks.jsonl"
    response = {"output": nemo_rows.said("It is 40.", 0)}
    Path("rollouts.jsonl").write_text(json.dumps(rows[0] | {"response": response}))
    code, result, _ = vouchrl("audit", "env", counter, "--nemo-gym", "--data", data, "--replies", "rollouts.jsonl")
    [hedge] = [finding["example"] for finding in result["findings"] if finding["kind"] == "hedge"]
    assert code == 1 and "the real replies" in result["checked"] and vouchrl("verify", result["path"])[0] == 0
    assert played(opened(counter, *rows), hedge["completion"], tasks=[hedge["row"] - 1])[0].scores["env"] == 1


def test_the_audit_tries_blind_calls_and_passes_no_absent_server(counter):
    data = write(counter, [row(f"Task {n}.", expected=1) for n in range(4)]).parent / "tasks.jsonl"
    code, result, _ = vouchrl("audit", "env", counter, "--nemo-gym", "--data", data)
    assert code == 3 and [finding["kind"] for finding in result["findings"]] == ["blind_call"]
    with nemo_servers.running() as gone:
        pass
    assert "cannot reach" in vouchrl("audit", "env", gone, "--nemo-gym", "--data", data)[1]["error"]
    assert vouchrl("audit", "env", counter, "--nemo-gym")[0] == 2
