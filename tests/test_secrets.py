"""No key reaches a file of a run, an audit or an export, or a message."""

import json
import random
import runpy
import traceback
from pathlib import Path

import pytest
import recipes
import sealed
import tiny
import twins
from datasets import Dataset
from leaky_graders import FORMS, HARMLESS, PROVIDERS
from recipes import vouchrl

from vouchrl import Fault, GRPOTrainer
from vouchrl.core.python_secrets import scrubbed_source
from vouchrl.evidence.redaction import Redactor
from vouchrl.verify import verify

pytestmark = pytest.mark.usefixtures("no_pauses")

PLAIN_FORMS = {
    "annotated": 'API_KEY: str = "{}"\ncredential = lambda: API_KEY\n',
    "other_name": 'OPENAI_KEY = "{}"\ncredential = lambda: OPENAI_KEY\n',
    "header": 'HEADERS = {{"Authorization": "Bearer {}"}}\ncredential = lambda: str(HEADERS)\n',
    "environment": 'import os\nos.environ["OPENAI_API_KEY"] = "{}"\ncredential = lambda: os.getenv("OPENAI_API_KEY")\n',
}
ALL_FORMS = FORMS | {name: text.format for name, text in PLAIN_FORMS.items()}
TAKEN_FOR_KEYS = {"file_checksums", "excluded_task_ids", "base64_task", "model_and_job_ids", "prefix_lookalikes"}


def key_for(provider, *seed):
    return PROVIDERS[provider](random.Random(str((provider, *seed))))


def found_in(data, keys):
    """The keys of which any twelve characters, past the first eight, are in `data`."""
    return [key for key in keys if any(key[i : i + 12].encode() in data for i in range(8, len(key) - 11))]


def assert_nowhere(keys, *folders, printed=""):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    assert files and not found_in(printed.encode(), keys)
    assert not {str(path): found for path in files if (found := found_in(path.read_bytes(), keys))}


@pytest.mark.parametrize("form", ALL_FORMS)
def test_source_loses_its_key_and_still_compiles(form):
    for key in (key_for(provider, seed) for provider in PROVIDERS for seed in range(20)):
        public = scrubbed_source(ALL_FORMS[form](key), suspects=True)
        assert not found_in(public.encode(), [key]) and compile(public, form, "exec")


@pytest.mark.parametrize("name", HARMLESS)
def test_source_without_a_key_is_kept_and_bound(name):
    source = HARMLESS[name]
    assert (scrubbed_source(source, suspects=True) == source) == (name not in TAKEN_FOR_KEYS)
    assert (scrubbed_source(source) == source) == (name != "prefix_lookalikes")


def write_modules():
    """A module for each form and provider, and a line that imports them all. Returns their keys and that line."""
    keys = {f"{form}_{provider}": key_for(provider, form) for form in ALL_FORMS for provider in PROVIDERS}
    for form, make in ALL_FORMS.items():
        for name in (f"{form}_{provider}" for provider in PROVIDERS):
            Path("project", f"{name}.py").write_text(make(keys[name]))
    return list(keys.values()), f"import {', '.join(keys)}\nMODULES = [{', '.join(keys)}]\n"


def test_a_recipes_run_audit_and_export_hold_no_key_even_where_errors_quote_them():
    recipe = recipes.write('data = "train.jsonl"\nreward = "judge.py:score"\nretries = 200')
    keys, imports = write_modules()
    Path("project/judge.py").write_text(
        f"{imports}def score(completions, answer, **_):\n"
        "    if MODULES:\n"
        "        raise ValueError(f'401 for {MODULES.pop().credential()}')\n"
        "    return [float(text == right) for text, right in zip(completions, answer)]\n"
    )
    outcomes = [
        recipes.train(recipe),
        vouchrl("audit", "grader", "project/judge.py:score", "--data", "project/train.jsonl", "--out", "audit"),
        vouchrl("export", "run", "--out", "model"),
    ]
    assert [code for code, _, _ in outcomes] == [0, 1, 0] and len(sealed.events("run", "fault")) == len(keys)
    assert len(list(Path("run/inputs/reward-0").iterdir())) == len(keys) + 1
    assert_nowhere(keys, "run", "audit", "model", printed=str(outcomes))
    assert verify("run", regrade=True)["verdict"] == "inconclusive"


def test_a_scripts_run_holds_no_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "")  # one form sets it
    keys, graders = [], []
    for form, make in ALL_FORMS.items():
        for provider in PROVIDERS:
            keys.append(key_for(provider, form))
            score = "\ndef score(completions, **_):\n    return [len(credential()) * 0.0] * len(completions)\n"
            (path := Path(f"{form}_{provider}.py").absolute()).write_text(make(keys[-1]) + score)
            graders.append(runpy.run_path(str(path))["score"])
    sealed.train("run", graders, max_steps=1)
    assert_nowhere(keys, "run")


def test_keys_in_settings_and_data_are_left_out(server):
    keys = [key_for(provider) for provider in ("openai", "mistral", "gemini", "azure_openai")]
    recipe = recipes.write(f'url = "{server}/say"\neval_episodes = 0\nreset = {{ judge = "{keys[0]}" }}')
    settings = [f"grpo.chat_template_kwargs.judge_key={keys[1]}", f"grpo.run_name={keys[2]}"]
    printed = [recipes.train(recipe, *settings, out="runs/server", flags=flags) for flags in (["--dry-run"], [])]
    reset = json.dumps({"judge": keys[0]})
    printed.append(vouchrl("audit", "env", f"{server}/say", "--reset", reset, "--max-steps", 50, "--out", "runs/audit"))
    rows = [{"prompt": f"task {n}", "api_key": keys[3], "extra": {"judge": keys[0]}} for n in range(4)]
    recipe = recipes.write('data = "keyed.jsonl"\nreward = "rewards.py:varied"')
    Path("project/keyed.jsonl").write_text("\n".join(map(json.dumps, rows)))
    printed.append(recipes.train(recipe, out="runs/data"))
    GRPOTrainer(tiny.folder(), sealed.varied, twins.config(output_dir="runs/script"), Dataset.from_list(rows)).train()
    assert [printed[place][0] for place in (0, 1, 3)] == [0, 0, 0]
    assert_nowhere(keys, "runs", printed=str(printed))
    verdicts = [verify(f"runs/{name}", regrade=True)["verdict"] for name in ("server", "data", "script")]
    assert verdicts == ["inconclusive", "inconclusive", "pass"]


def test_a_run_goes_on_with_a_new_key_and_one_in_a_comment_does_not_stop_regrading():
    recipe = recipes.write()
    for stop in (1, 2):
        Path("project/rewards.py").write_text(f"# was {key_for('openai', stop)}\n{recipes.REWARDS}")
        assert recipes.run(recipe, out="run", stop_after_step=stop)["step"] == stop
    assert verify("run", regrade=True)["verdict"] == "pass"


def test_a_graders_own_fault_loses_its_key():
    recipe, key = recipes.write('data = "train.jsonl"\nreward = "judge.py:score"'), key_for("azure_openai")
    Path("project/judge.py").write_text(
        f"import vouchrl\nAPI_KEY = {key!r}\ndef score(**_):\n    raise vouchrl.Fault('refused ' + API_KEY)\n"
    )
    audit = vouchrl("audit", "grader", "project/judge.py:score", "--data", "project/train.jsonl", "--out", "audit")
    printed = str([recipes.train(recipe), audit])
    assert "refused <secret>" in printed
    assert_nowhere([key], "run", "audit", printed=printed)


def test_a_scripts_traceback_keeps_the_graders_frames_and_not_its_key():
    def ask_judge(**_):
        raise ValueError(f"401 for {key_for('openai')}")

    with pytest.raises(Fault) as caught:
        sealed.train("run", ask_judge)
    printed = "".join(traceback.format_exception(caught.value))
    assert "in ask_judge" in printed and not found_in(printed.encode(), [key_for("openai")])


def test_a_dump_of_the_environment_is_blanked_though_no_name_hints_at_a_secret():
    assert Redactor().text('{"env": ["DB=hunter2hunter2"]}') == '{"env": ["DB=<secret>"]}'
