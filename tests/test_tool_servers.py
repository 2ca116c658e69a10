"""Recipes on OpenEnv's tool servers, and on servers with the user's own rows and graders."""

import json
from pathlib import Path

import pytest
import recipes
import scripted
import servers
import tiny
from recipes import assert_stopped_by_fault, train, vouchrl
from scripted import NO_LOGPROBS, played
from tool_servers import RULES
from trl import chat_template_utils as templates
from typer.testing import CliRunner

from vouchrl import Fault
from vouchrl.audit import audit_env
from vouchrl.cli import app
from vouchrl.envs.served import ConversationGraders
from vouchrl.gym.client import Endpoint
from vouchrl.gym.identity import identity
from vouchrl.gym.remote import RemoteEnvironment, Rules
from vouchrl.gym.rows import Rows, row_arguments
from vouchrl.runs.events import last_event
from vouchrl.train.api import DEMO_RECIPE
from vouchrl.train.recipe.inputs import read_rows
from vouchrl.train.recipe.schema import Env

pytestmark = pytest.mark.usefixtures("no_pauses")

GRADERS = """
def echoed(completions, word, observations, **_):
    assert all(seen[0]["metadata"]["status"] == "ready" for seen in observations)
    return [float(any(m["role"] == "tool" and m["content"] == w for m in said)) for said, w in zip(completions, word)]

def heard(completions, word):
    return [float(said[1:2] == [{"role": "tool", "name": "echo", "content": w}]) for said, w in zip(completions, word)]

def trusts_a_call(completions, **_):
    return [float(len(said[0]["tool_calls"])) for said in completions]
"""
OWN = 'data = "words.jsonl"\nreward = "graders.py:echoed"\nmax_turns = 2'


def opened(server, name, rows=None, **rules):
    return RemoteEnvironment(Endpoint(f"{server}/tools/{name}"), Rules(**rules), rows and Rows(rows))


def write(url, env=""):
    recipe = recipes.write(f'url = "{url}"\n{env}')
    (recipe.parent / "graders.py").write_text(GRADERS)
    for name, numbers in [("words", range(6)), ("others", range(6, 8))]:
        rows = [
            {"prompt": f"Say word {n}.", "word": "WORD" if n % 2 else "word", "shouts": n % 2 == 1} for n in numbers
        ]
        (recipe.parent / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return recipe


def episodes(run="run"):
    return [json.loads(line) for line in Path(run, "ledger/episodes.jsonl").read_text().splitlines()]


def test_a_task_in_the_metadata_is_posed_and_paid(server):
    [episode] = played(opened(server, "questions"), "look_up(1007)", "look_up(then)", 'submit("37")', tasks=[7])
    assert episode.prompt[-1]["content"] == "What was the revenue in 1007?"
    assert "truly" not in episode.opening and "select 41" not in episode.opening
    assert episode.told == ['{"revenue":37}', "That is not a valid action: 'then' is not of type 'integer'."]
    assert (episode.scores, episode.end) == ({"env": 1.0, "invalid_actions": -1.0}, "done")
    chosen = opened(server, "questions", observation_fields=["metadata.question", "metadata.company"])
    assert played(chosen, "No idea.")[0].prompt[-1]["content"].endswith("?\ncompany: acme")


@pytest.mark.parametrize("template", [tiny.CHATML, templates.qwen2_5_chat_template], ids=["text", "tools"])
def test_a_plain_reply_ends_the_episode_and_costs_nothing(server, template):
    call = '<tool_call>\n{"name": "look_up", "arguments": {"year": 1}}\n</tool_call>'
    [episode] = played(opened(server, "questions"), call, "It is 37.", template=template)
    assert (episode.scores, episode.end, len(episode.actions)) == ({"env": 0.0, "invalid_actions": 0.0}, "reply", 1)


def test_each_row_has_the_tools_of_its_own_scenario(server):
    rows = [{"prompt": "Be quick.", "scenario": "shop"}, {"prompt": "Be slow.", "scenario": "bank"}]
    shop, bank = played(opened(server, "worlds", rows), "open_bank()", "Done.", tasks=[0, 1])
    assert bank.prompt[-1]["content"] == "Be slow.\n\nOpen the bank." and bank.reset == {
        "seed": 1_000_001,
        "scenario": "bank",
    }
    assert (bank.told, bank.scores["env"], shop.scores["env"]) == (
        ["open"],
        1.0,
        0.0,
    ) and "open_bank" not in shop.opening


def test_a_history_is_shown_once_and_luck_within_a_group_is_noticed(server, caplog):
    episode, _ = played(opened(server, "arena", max_turns=3), "[1]", "[2]", "[3]", tasks=[0, 0])
    assert episode.prompt[-1]["content"] == f"prompt: {RULES}\nlegal_players: [0]" and not caplog.text
    assert episode.told == [f"messages: [Player] [{n}]\n[GAME] No." for n in (1, 2)]
    played(opened(server, "arena", max_turns=2), "hint", "hint", tasks=[0, 0])
    assert "a group's samples play different games" in caplog.text


def test_the_identity_has_the_tools(server):
    first, second = (identity(opened(server, name)) for name in ("echo", "described"))
    assert [name for name in first if first[name] != second[name]] == ["tools"]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("", "is empty; choose what to show with env.observation_fields, from: metadata.status, metadata.message"),
        ('observation_fields = ["metadata.message"]', "pays nothing, so a reward is needed"),
        ('data = "words.jsonl"', "pays nothing, so a reward is needed"),
        ('reward = "graders.py:echoed"', "grader echoed needs 'word', which the server does not give it"),
        (f'{OWN}\nprompt = "{{wrod}}"', "words.jsonl, row 1: 'wrod' is missing; did you mean 'word'?"),
        (f"{OWN}\neval_episodes = 3", "eval_episodes does not go with data"),
    ],
)
def test_a_recipe_that_could_teach_nothing_is_refused(server, env, message):
    code, result, _ = train(write(f"{server}/tools/echo", env))
    assert code == 2 and message in result["error"] and not Path("run").exists()


@pytest.mark.parametrize(
    ("route", "reset"), [("say", "turns = 9, silent = true"), ("tools/worlds", "scenario = 'ruin'")]
)
def test_a_server_that_turns_out_never_to_pay_stops_the_run(server, route, reset):
    env = f"eval_episodes = 0\nmax_turns = 1\nreset = {{{reset}}}"
    code, result, _ = train(write(f"{server}/{route}", env), "grpo.max_steps=1")
    assert code == 2 and "so a reward is needed" in result["error"]


def test_a_grader_does_not_turn_a_last_reward_of_nan_into_zero(server):
    environment = opened(server, "worlds", reset={"scenario": "void"}).graded_by(ConversationGraders([]))
    assert played(environment, "open_void()", "Done.")[0].scores["env"] == 0
    with pytest.raises(Fault, match="NaN"):
        played(environment, "open_void(wide=true)")


def test_the_audit_notes_a_tool_that_raises(server):
    [note] = audit_env(f"{server}/tools/echo", reset={"trouble": "disk full"}, max_steps=30)["findings"]
    assert note["kind"] == "error" and "disk full" in note["example"]["error"]


def test_a_dry_run_shows_the_opening_and_warns_of_what_is_ignored(server):
    recipe = write(f"{server}/tools/echo", f"{OWN}\nreset.shuots = true")
    done = CliRunner().invoke(app, ["train", str(recipe), "--dry-run"])
    code, plan, errors = done.exit_code, json.loads(done.stdout), done.stderr
    assert (
        code == 0
        and plan["opening"].endswith("Say word 0.<|im_end|>\n<|im_start|>assistant\n")
        and plan["opening"] in errors
    )
    assert "'shuots' changed nothing" in errors and errors.count("warning") == 1
    recipe = write(f"{server}/tools/arena", 'observation_fields = ["messages", "metadata.absent"]')
    assert "'metadata.absent', which the server has not shown" in (errors := vouchrl("train", recipe, "--dry-run")[2])
    assert "differ in state.hidden, so the server seems to ignore seeds" in errors


def test_own_rows_and_graders_train_resume_and_regrade(server, monkeypatch):
    scripted.in_training(monkeypatch, "echo(word)", "No.")
    recipe = write(
        f"{server}/tools/echo",
        f'{OWN}\neval_data = "others.jsonl"\ncheck_reward = "graders.py:heard"\n[sampling]\nrest = 2{NO_LOGPROBS}',
    )
    assert train(recipe, "grpo.reward_weights=[1, 2]", flags=["--stop-after-step", 1])[0] == 0
    code, result, errors = train(recipe, "grpo.reward_weights=[1, 2]")
    assert code == 0 and "resuming" in errors and result["eval"]["after"]["rewards"]["echoed"] == 1
    assert [row["reward"] for row in episodes()] == [2, 0] * 8
    assert last_event(Path("run"), "watch")["checks"] == [1, 0] * 4
    assert all(row["reset"]["shouts"] == (row["task"] % 2 == 1) for row in episodes())
    assert vouchrl("verify", "run", "--regrade")[0] == 0
    Path("stingy.py").write_text("def echoed(completions, **_): return [0.0] * len(completions)")
    assert vouchrl("verify", "run", "--regrade", "--reward", "stingy.py:echoed")[0] == 1
    (recipe.parent / "words.jsonl").write_text((recipe.parent / "words.jsonl").read_text().replace("Say", "Echo"))
    assert "data is different" in train(recipe, "grpo.reward_weights=[1, 2]")[1]["error"]


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("device,command\nrouter,start\nmodem,reset\nswitch,prompt\n", None),
        ("device\nrouter\nseed\nswitch\n", None),
        ("Our devices,\nDevice,Seed\nrouter,1\nmodem,2\nswitch,3\n", "Start {device}."),
        ("Name,Number\ndevice,seed\nrouter,1\nmodem,2\nswitch,3\n", "Start {device}."),
        ("Our devices\n\ndevice\nrouter\nmodem\nswitch\n", "Start {device}."),
    ],
)
def test_a_value_is_not_taken_for_the_header(text, prompt):
    Path("rows.csv").write_text(text)
    [table] = read_rows(Env(url="http://127.0.0.1:1", data="rows.csv", prompt=prompt), Path(), [])
    assert [row["device"] for row in table.rows][::2] == ["router", "switch"]


def test_a_column_reset_without_arguments_in_it_is_refused():
    with pytest.raises(ValueError, match="has to hold an object"):
        row_arguments({"reset": False, "level": 3})


def test_a_models_own_run_with_rows_and_graders_passes_every_check(server):
    recipe = write(f"{server}/say", f"{recipes.DATA.replace('train.jsonl', 'train.csv')}\nmax_turns = 2")
    (data := recipe.parent / "train.csv").write_text("Our tasks\nPrompt,Seed\ntask 1:,1000007\ntask 2:,1000008\n")
    assert train(recipe)[1]["has_signal"] and episodes()[0]["prompt"][-1]["content"].startswith("task ")
    code, result, _ = vouchrl("verify", "run", "--full", "--data", data)
    assert code == 0, result["claims"]


def test_the_audit_tries_the_graders_on_a_reply_without_calls(server):
    recipe = write(
        f"{server}/tools/worlds", 'reward = "graders.py:trusts_a_call"\naccept_findings = ["no_progress", "unbounded"]'
    )
    code, result, _ = vouchrl("train", recipe, "--out", "run")
    assert code == 3 and "KeyError: 'tool_calls'" in result["error"]


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("die", "cannot reach"), ("hang", "did not answer a step"), ("the disk is full", "failed in the tool echo")],
)
def test_a_failing_tool_server_yields_no_example(server, losses, monkeypatch, trouble, message):
    scripted.in_training(monkeypatch, "echo(word)", "No.")

    def outcome(url):
        limits = f"retries = 1\nreconnect_timeout = 1\ntimeout = {2 if trouble == 'hang' else 20}"
        return train(write(f"{url}/tools/echo", f'{OWN}\n{limits}\nreset.trouble = "{trouble}"{NO_LOGPROBS}'))

    if trouble == "die":
        with servers.running() as address:
            assert_stopped_by_fault(outcome(f"http://{address}"), losses, message)
    else:
        assert_stopped_by_fault(outcome(server), losses, message)


def test_a_tools_exception_is_shown_if_the_recipe_says_so(server):
    environment = opened(server, "echo", [{"prompt": "Go.", "trouble": "no such word"}], tool_errors="show")
    assert played(environment, "echo(word)", "Oh.")[0].told == ["Error: Error calling tool 'echo': no such word"]


def test_sdk_python_is_the_interpreter_of_a_shipped_server():
    code, result, _ = vouchrl(
        "train", DEMO_RECIPE, "--dry-run", "--sdk-python", "bin/absent", settings=[f"model={tiny.folder()}"]
    )
    assert code == 2 and f"env.python: cannot run {Path('bin/absent').absolute()}" in result["error"]
