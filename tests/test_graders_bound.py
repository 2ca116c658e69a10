"""A run is bound to the values that its graders use, and all parts of vouchrl call a grader alike."""

import dataclasses
import itertools
import json
import runpy
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import recipes
import sealed
from recipes import vouchrl
from transformers import TrainerCallback, TrainerState

from vouchrl import GRPOTrainer, InputError
from vouchrl.grading.opening import open_function
from vouchrl.verify import verify

HEAD = "import argparse, collections, dataclasses, enum, functools, re, numpy, pandas, torch, vouchrl\n"
FORMS = {
    "list": "W = [{}]\ndef score(**_):\n    out = []\n    out.append(W[0])",
    "item": "W = dict(a={})\ndef score(**_):\n    out = dict()\n    out['a'] = W['a']",
    "rebound": "W = {}\ndef score(**_):\n    global W\n    W = W * 1",
    "default": "def score(w=[{}], **_): return w",
    "closure": "def make(w): return lambda **_: [].append(w)\nscore = make([{}])",
    "partial": "score = functools.partial(lambda w, **_: w, w=dict(a=[{}]))",
    "counter": "W = collections.defaultdict(float, a={})\ndef score(**_): return W",
    "array": "W = numpy.array([{}])\ndef score(**_): return W",
    "tensor": "W = torch.tensor([{}])\ndef score(**_): return W",
    "frame": "W = pandas.DataFrame(dict(a=[{}]))\ndef score(**_): return W",
    "namespace": "args = argparse.Namespace(w={})\ndef score(**_): return args.w",
    "dataclass": "@dataclasses.dataclass\nclass C: w: list\nc = C([{}])\ndef score(**_): return c.w",
    "getattr": "c = argparse.Namespace(w_1={})\ndef score(**_): return getattr(c, 'w_' + str(1))",
    "class-attribute": "class C: W = {}\ndef score(**_): return C.W",
    "enum": "class E(enum.Enum): A = {}\ndef score(**_): return E.A.value",
    "attribute": "class G:\n    def __call__(self, **_): return self.w\nscore = G()\nscore.w = dict(a={})",
    "inherited": "class B:\n    def f(s): return {}\nclass G(B):\n    def __call__(s): return s.f()\nscore = G()",
    "slots": "class G:\n    __slots__ = ['w']\n    def f(self): return self.w\ng = G()\ng.w = {}\nscore = g.f",
    "property": "class G:\n    w = property(lambda _: {})\n    def __call__(self): return self.w\nscore = G()",
    "functions": "CHECKS = dict(a=lambda: {})\ndef score(**_): return CHECKS",
    "cached": "@functools.cache\ndef helper(): return {}\ndef score(**_): return helper()",
    "decorator": "def by(k): return lambda f: functools.wraps(f)(lambda: k * f())\n@by({})\ndef score(): return 1",
    "answer-key": "ANSWER_KEY = dict(a='{}')\ndef score(**_): return ANSWER_KEY",
    "secret-number": "SECRET = {}\ndef score(**_): return SECRET",
    "end-token": "TOKEN = '</answer {}>'\ndef score(**_): return TOKEN",
    "url-pattern": "P = r'https?://a{}'\ndef score(**_): return P",
    "super": "class B:\n    def f(s): return {}\nclass G(B):\n    def f(s): return super().f()\nscore = G().f",
    "wrapper": "class G:\n    def __call__(s): return s.w\nscore = functools.update_wrapper(G(), len)\nscore.w = {}",
    "routes": "class R: pass\nA, B = R(), R()\nA.w, B.w = 1, 2\nT = [A, B, [A, B][{} > 0]]\nscore = lambda: T[2].w",
    "closures": "make = lambda w: lambda: w\nA, B = make(1), make(2)\nT = [A, B, [A, B][{} > 0]]\nscore = lambda: T",
    "user-dict": "W = collections.UserDict(a={})\ndef score(**_): return W",
    "dict-method": "class C(dict):\n    def f(s): return {}\nc = C()\ndef score(**_): return c.f()",
    "enum-method": "class E(enum.Enum):\n    A = 1\n    def f(s): return {}\ne = E.A\ndef score(**_): return e.f()",
    "coded-answers": "ANSWER_KEY = 'B2A4C1D3A2C4{}'\ndef score(**_): return ANSWER_KEY",
    "paths-as-answers": "ANSWERS = ['/usr/bin/{}']\ndef score(**_): return ANSWERS",
    "slash-command": "MODE = '/think{}'\ndef score(**_): return MODE",
    "long-number": "W = [9**9999 + {}]\ndef score(**_): return W",
    "cycle": "W = [{}]\nW.append(W)\ndef score(**_): return W",
}
SCRIPT = """
WEIGHTS = {{0: {weight}, 1: 0.5, 2: 0.0}}
SEEN = {seen}
{decorator}
def score(completion_ids, **_):
    scores = []
    for ids in completion_ids:
        SEEN.append(1)
        scores.append(WEIGHTS[sum(ids) % 3] + {bonus})
    return scores
"""
_NUMBERS = itertools.count()


def grader(source):
    """As another process would make it: from its source, and with values that nothing has changed yet."""
    (path := Path(f"script_{next(_NUMBERS)}.py")).write_text(HEAD + source)
    return runpy.run_path(str(path.absolute()))["score"]


def script(weight=1.0, seen=(), decorator="", bonus=0):
    return grader(SCRIPT.format(weight=weight, seen=list(seen), decorator=decorator, bonus=bonus))


def digests(source):
    from vouchrl.grading.bindings import bind

    return bind(grader(source)).digests


@pytest.mark.parametrize("form", FORMS)
def test_a_changed_value_changes_the_binding(form):
    assert digests(FORMS[form].format(1)) == digests(FORMS[form].format(1)) != digests(FORMS[form].format(-5))


@pytest.mark.parametrize(
    "source",
    [
        "URL = 'http://judge-{}:8000'\ndef score(**_): return URL",
        "import pathlib\nP = pathlib.Path('data/{}')\ndef score(**_): return P",
        "HEADERS = dict(Authorization='Bearer hunter2hunter{}')\ndef score(**_): return HEADERS",
        "def score(**_): return dict(api_key='a-new-key-{}')",
        "args = argparse.Namespace(w=1, max_steps={})\ndef score(**_): return args.w",
        "args = argparse.Namespace(w=1, max_steps={})\ndef score(c, **_): return args.w, getattr(c, 'content', c)",
        "def score(url='http://judge-{}:8000', **_): return url",
        "CONFIG = dict(urls=['http://judge-{}:8000'])\ndef score(**_): return CONFIG",
        "c = collections.namedtuple('C', 'url w')('http://judge-{}:8000', 1)\ndef score(**_): return c.url, c.w",
        "CACHE = [{}]\n@vouchrl.stateful('CACHE')\ndef score(**_): return CACHE",
        "@vouchrl.stateful('n')\nclass G:\n    def __call__(self): return self.n\nscore = G()\nscore.n = {}",
    ],
)
def test_places_keys_unused_settings_and_named_state_may_change(source):
    assert digests(source.format(1)) == digests(source.format(2))


def test_the_binding_follows_the_users_modules_and_is_the_same_in_every_process():
    Path("main.py").write_text(
        "import config\nfrom helper import f\nfrom vouchrl.grading.bindings import bind\n"
        "def score(**_):\n    from late import W\n    return config.W, f(), W, [rule.word for rule in config.RULES]\n"
        "print(bind(score).digests)"
    )

    def bound(weight, scale, seed, late=1):
        rules = "import attrs\n@attrs.frozen\nclass Rule: word: str\nRULES = set(map(Rule, 'abcdef'))\n"
        Path("config.py").write_text(f"{rules}W = {{'a', 'b', 'c', {weight}, object}}")
        Path("late.py").write_text(f"W = {late}\nraise SystemExit('binding must not run this')")
        Path("helper.py").write_text(f"SCALE = {scale}\ndef f(): return SCALE in {{'x', 'y', 'z'}}")
        return subprocess.check_output([sys.executable, "-B", "main.py"], env={"PYTHONHASHSEED": seed})

    assert bound(1, 1, "1") == bound(1, 1, "2") not in (bound(2, 1, "1"), bound(1, 2, "1"), bound(1, 1, "1", 2))


def test_a_changed_weight_is_refused_though_the_grader_appends():
    sealed.train("run", first := script(), how={"stop_after_step": 2})
    with pytest.raises(InputError, match=r"reward\.score is different in WEIGHTS"):
        sealed.train("run", script(weight=-5.0))
    first.__globals__["WEIGHTS"][0] = -5.0
    with pytest.raises(InputError, match="different in WEIGHTS; "):
        sealed.train("run", first)
    first.__globals__["WEIGHTS"][0] = 1.0
    sealed.train("run", first, how={"stop_after_step": 4})  # with SEEN as training left it
    sealed.train("run", script())
    sealed.train("unbroken", script())
    assert sealed.outcome("run") == sealed.outcome("unbroken") and verify("run", regrade=True)["verdict"] == "pass"


def test_state_can_be_named_after_the_run_began():
    sealed.train("run", script(), how={"stop_after_step": 2})
    with pytest.raises(InputError, match=r"@vouchrl\.stateful\('SEEN'\)"):
        sealed.train("run", script(seen=[7]))
    with pytest.raises(InputError, match="'SEAN', which the grader does not use"):
        sealed.train("run", script(decorator="@vouchrl.stateful('SEAN')"))
    assert sealed.train("run", script(seen=[7], decorator="@vouchrl.stateful('SEEN')")).state.global_step == 6


def test_state_that_a_resume_forgets_is_warned_of_and_is_no_forgery(caplog):
    sealed.train("run", script(bonus="(len(SEEN) < 5)"), how={"stop_after_step": 2})
    sealed.train("run", script(bonus="(len(SEEN) < 5)"))
    result = verify("run", regrade=True)
    assert "training changed reward.score:SEEN" in caplog.text
    assert result["verdict"] == "inconclusive" and "state is not in the run" in result["undecided"][0]


def test_state_is_warned_of_after_a_kill_too(caplog):
    class CopiesTheFolder(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == 3:
                shutil.copytree("run", "killed")

    trainer = sealed.trainer("run", script())
    trainer.add_callback(CopiesTheFolder())
    trainer.train()
    sealed.train("killed", script())
    assert "training changed reward.score:SEEN" in caplog.text
    assert len(sealed.events("run", "grader_state")) == 1


def test_a_grader_in_another_process_is_bound_by_its_function_and_its_source():
    def train(name, weight=1, **how):
        Path("graders.py").write_text(
            f"def strict(completions, **_): return [{weight} * len(text) for text in completions]\n"
            "def lenient(completions, **_): return [len(text) % 2 for text in completions]\n"
        )
        with closing(open_function(f"graders.py:{name}")) as grader:
            return sealed.train("run", grader, how=how)

    train("strict", stop_after_step=2)
    for change in (["lenient"], ["strict", -50]):
        with pytest.raises(InputError, match=r"reward\.ProcessGrader"):
            train(*change)
    assert len(train("strict").watch.gradients) == 4


def test_graders_get_the_same_state_in_training_audits_and_regrading():
    recipe = recipes.write('data = "train.jsonl"\neval_data = "test.jsonl"\nreward = "stated.py:score"')
    Path("project/stated.py").write_text(
        "def score(completions, answer, trainer_state, **others):\n"
        f"    assert set(vars(trainer_state)) == { ({field.name for field in dataclasses.fields(TrainerState)}) }\n"
        "    assert set(others) == {'prompts', 'completion_ids', 'log_extra', 'log_metric'}\n"
        "    assert trainer_state.is_world_process_zero\n"
        "    pairs = zip(completions, answer)\n"
        "    bonus = trainer_state.global_step / trainer_state.max_steps + len(trainer_state.log_history)\n"
        "    return [(text == right) + bonus * trainer_state.logging_steps for text, right in pairs]\n"
    )
    audit = vouchrl("audit", "grader", "project/stated.py:score", "--data", "project/train.jsonl")[1]
    assert "crash" not in [finding["kind"] for finding in audit["findings"]]
    assert vouchrl("train", recipe, "--out", "run", settings=["grpo.max_steps=3"])[0] == 0
    assert verify("run", regrade=True)["verdict"] == "pass"


class Shaping(GRPOTrainer):
    def _calculate_rewards(self, inputs, prompts, completions, completion_ids):
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids)
        return rewards - rewards.new_tensor([[ids[0] % 5] for ids in completion_ids])


class Replacing(GRPOTrainer):
    def _calculate_rewards(self, inputs, prompts, completions, completion_ids):
        scores = sealed.varied(completion_ids, prompts)
        return self.reward_weights.new_tensor([[s - ids[0] % 5] for s, ids in zip(scores, completion_ids, strict=True)])


@pytest.mark.parametrize("kind", [Shaping, Replacing])
def test_the_ledger_holds_rewards_as_a_subclass_shaped_them(kind):
    sealed.train("run", kind=kind, max_steps=2)
    for row in map(json.loads, Path("run/ledger/episodes.jsonl").read_text().splitlines()):
        [earned] = sealed.varied([row["completion_ids"]], [row["prompt"]])
        assert (
            row["reward"] == row["scores"]["varied"] == pytest.approx(earned - row["completion_ids"][0] % 5, abs=1e-6)
        )
    assert verify("run", replay="all")["verdict"] == "pass"
    result = verify("run", regrade=True)
    assert result["verdict"] == "inconclusive" and "shaped the rewards" in result["undecided"][0]
