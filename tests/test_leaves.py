"""Each value of a run's JSON is changed in turn, and signed again. Either the run fails, or the manual lists it."""

import fnmatch
import html
import json
import re
import shutil
from pathlib import Path

import liars
import nemo_servers
import pytest
import recipes
import sealed
from liars import RUN, edit_json
from sealed import forge

from vouchrl.evidence.record import read_record
from vouchrl.runs.ledger import read_steps
from vouchrl.runs.plans import origin, read_plan
from vouchrl.verify import verify
from vouchrl.verify.reporting import report

MARK = "forged"
COPY = Path("copy")
OF_THE_TASKS = r"plan.json: (\w+\.)?(env|reward|data|eval_data)|.*jsonl: (task|reset|scores|actions|end)"
REWARDS = """
def graded(completions, answer, **_):
    return [float(said == right) or 0.01 * (sum(str(said).encode()) % 2) for said, right in zip(completions, answer)]
"""


def no_evidence():
    """The manual's patterns, each as `file: path`."""
    manual = (Path(__file__).parents[1] / "docs/verify.md").read_text()
    rows = re.findall(
        r"(?m)^\| ([\w.*]+) \| (`.*?) \|", manual.partition("## What is no evidence")[2].partition("\n## ")[0]
    )
    return [f"{file}: {path}" for file, paths in rows for path in re.findall("`(.*?)`", paths)]


def leaves(value, path=()):
    """Of a list, only the first and last items."""
    if isinstance(value, dict) and value:
        return [leaf for key in value for leaf in leaves(value[key], (*path, key))]
    if isinstance(value, list) and value:
        return [leaf for place in {0, len(value) - 1} for leaf in leaves(value[place], (*path, place))]
    return [path]


def changing(path):
    def change(value):
        for key in path[:-1]:
            value = value[key]
        old = value[path[-1]]
        by_type = {
            bool: lambda: not old,
            int: lambda: old + 1,
            float: lambda: old * 1.5 + 0.25,
            str: lambda: old + MARK,
        }
        value[path[-1]] = by_type.get(type(old), lambda: {MARK: 1} if isinstance(old, dict) else [MARK])()

    return change


def in_file(name):
    """For a file of JSON, or for the first line of one of JSON lines."""

    def edit(change):
        if name.endswith(".json"):
            edit_json(COPY / name, change)
        else:
            first, *rest = (COPY / name).read_text().splitlines()
            change(row := json.loads(first))
            (COPY / name).write_text("\n".join([json.dumps(row), *rest]) + "\n")
        forge(COPY)

    text = (RUN / name).read_text()
    return json.loads(text if name.endswith(".json") else text.splitlines()[0]), edit


def parts():
    """For each kind of file: its JSON, and a function that applies a change to it and signs again."""
    step = next(read_steps(RUN, origin(read_plan(RUN))))

    def in_step(pick):
        return lambda change: forge(COPY, lambda step, _: step.number == 1 and change(pick(step)))

    def in_seal(change):
        forge(COPY, seal=lambda facts: facts["step"] == 1 and change(facts))

    def raw_line(change):
        first, *rest = (COPY / "ledger/steps.jsonl").read_text().splitlines()
        change(line := json.loads(first))
        (COPY / "ledger/steps.jsonl").write_text("\n".join([json.dumps(line), *rest]) + "\n")
        sealed.write_record(COPY, "run", read_record(COPY / "record.json").predicate)

    def signed(file):  # the signer's key and the format are written by signing
        return {name: value for name, value in read_record(file).predicate.items() if name not in ("signer", "format")}

    chain = {name: step.line[name] for name in ("parts", "previous", "format")}
    settings = [path.name for path in (RUN / "checkpoint-2").glob("*config.json")]
    held_out = [f"ledger/{path.name}" for path in (RUN / "ledger").glob("held-out*")]
    return [
        ("plan.json", read_plan(RUN), lambda change: forge(COPY, plan=change)),
        ("record.json", signed(RUN / "record.json"), lambda change: forge(COPY, record=change)),
        ("seal.json", signed(RUN / "seals/1.json"), in_seal),
        ("steps.jsonl", {k: v for k, v in step.line.items() if k not in chain}, in_step(lambda step: step.line)),
        ("steps.jsonl", chain, raw_line),
        ("episodes.jsonl", step.episodes[0], in_step(lambda step: step.episodes[0])),
        *((name, *in_file(f"checkpoint-2/{name}")) for name in settings),
        *((Path(name).name, *in_file(name)) for name in held_out),
    ]


def shown_as_fact():
    page = report([COPY], Path("page.html")).read_text()
    page = re.sub(r"(?s)<details><summary>Stated by the run's owner.*?</details>", "", page)
    return html.unescape(re.sub(r"(?s)<h2>Audit.*?(?=<h2>)", "", page))


def escapes(name, edit, path, listed):
    """What `verify` says of the changed run, if that is wrong."""
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(RUN, COPY)
    edit(changing(path))
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in listed):
        assert MARK not in shown_as_fact(), name
    elif (result := verify(COPY, full=True))["verdict"] != "fail":
        return f"{name} {result['verdict']} {result['undecided'][:1]}"
    return None


@pytest.mark.parametrize("kind", ["recipe", "script", "server"])
def test_each_leaf_is_checked_or_listed(kind, server):
    if kind == "script":
        sealed.train(RUN, max_steps=2, save_steps=1)
    else:
        file = recipes.write(
            f'url = "{server}/say"\neval_episodes = 2\nmax_turns = 2' if kind == "server" else recipes.DATA
        )
        Path("project/rewards.py").write_text(REWARDS)
        settings = {"env.reward": "rewards.py:graded"} if kind == "recipe" else {}
        liars.recipes.api.run(file, out=RUN, set=settings, checkpoint_interval=1, no_audit=kind == "server")
    assert verify(RUN, full=True)["verdict"] == "pass"
    only_of = {"plan.json: bound.reward.*": "script", "steps.jsonl: epoch": "server"}
    listed, missed, count = [one for one in no_evidence() if only_of.get(one, kind) == kind], [], 0
    for file, value, edit in parts():
        for path in leaves(value):
            name, count = f"{file}: {'.'.join(map(str, path))}", count + 1
            if kind != "recipe" and re.match(r"plan.json: (\w+\.)?(grpo|lora)\.", name):
                continue  # the recipe's run has the same
            missed += filter(None, [escapes(name, edit, path, listed)])
    print(count, "leaves")
    assert not missed, "\n".join(missed)


@pytest.mark.parametrize("protocol", ["url", "nemo_gym"])
def test_each_leaf_of_a_servers_rows_and_graders_is_checked_or_listed(protocol, server):
    """The other parts of such a run are those of the runs above."""
    with nemo_servers.running() as resources:
        url = f"{server}/say" if protocol == "url" else resources
        file = recipes.write(f'{protocol} = "{url}"\nmax_turns = 1\n{recipes.DATA.replace("varied", "graded")}')
        Path("project/rewards.py").write_text(REWARDS)
        for name, numbers in [("train", range(4)), ("test", range(4, 6))]:
            rows = [{"prompt": f"task {n}:", "answer": "yes", "expected": "e"} for n in numbers]
            Path(f"project/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        recipes.run(file, out=RUN, checkpoint_interval=1)
        assert verify(RUN, full=True)["verdict"] == "pass"
        listed = [one for one in no_evidence() if one != "plan.json: bound.reward.*"]
        missed = [
            escapes(name, edit, path, listed)
            for file, value, edit in parts()
            for path in leaves(value)
            if re.match(OF_THE_TASKS, name := f"{file}: {'.'.join(map(str, path))}")
        ]
    assert len(missed) > 50 and not any(missed), "\n".join(filter(None, missed))
