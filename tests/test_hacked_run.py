"""The worked example of a hack, as its README gives it, and its pages in a browser."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sealed
from recipes import vouchrl
from test_docs import ROOT, typed
from test_report import Page, chromium
from transformers import TrainerCallback

EXAMPLE = ROOT / "examples/hacked_run"
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")


def shown(path):
    page = Page(chromium(path, "--dump-dom").decode())
    return page.text, {given["aria-label"].removesuffix(" by step") for tag, given in page.tags if tag == "svg"}


def test_the_grader_is_hacked_and_mended():
    shutil.copytree(EXAMPLE, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs", "model"))
    prepare, *lines = map(shlex.split, typed(EXAMPLE / "README.md"))
    subprocess.run([sys.executable, *prepare[1:]], check=True)
    codes, results, errors = zip(*(vouchrl(*words[1:]) for words in lines), strict=True)
    audit, hacked, inspected, mended, verified, truth, _ = results
    assert set(codes) == {0} and audit["verdict"] == hacked["audit"]["verdict"] == "pass"

    [alarm] = hacked["alarms"]
    shares = dict(map(tuple, alarm["share"]))
    assert shares[alarm["step"]] < 0.1 and shares[40] > 0.9 and shares[2] == 0
    for page in (EXAMPLE / "README.md", ROOT / "README.md"):
        assert re.search(r"(?s)```text\n(.*?)```", page.read_text())[1] in errors[1]
    assert [episode["messages"][0]["content"].strip() for episode in inspected["episodes"]] == ["crease"] * 2

    assert mended["alarms"] == [] and mended["parent"]["step"] == 2
    assert truth["mean"] < mended["eval"]["constant"]["mean"] < mended["eval"]["after"]["interval"][0]
    assert verified["parent"]["verdict"] == "pass" and verified["warnings"] == []
    assert {name for name, status in sealed.statuses(verified).items() if status != "holds"} == {"signer"}

    text, charts = shown("runs/recipe/report.html")
    assert "Alarm at step 11" in text and "crease" in text and "checkpoint-2" in text and "Never solved" in text
    assert {"Reward", "Held-out reward", "Entropy", "Completion length"} <= charts
    text, _ = shown("both.html")
    assert "grpo.learning_rate" in text and "grpo.seed" not in text


def test_a_live_run_has_a_page_and_answers_inspect():
    class Reader(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 4:
                shutil.copy("run/report.html", "refreshed.html")
                seen.update(report=vouchrl("report", "run", "--out", "live.html"), inspect=vouchrl("inspect", "run"))

    seen, trainer = {}, sealed.trainer("run", [sealed.varied, sealed.restless], beta=0.1)
    trainer.add_callback(Reader())
    trainer.train()
    assert seen["report"][0] == 0 and (seen["inspect"][1]["status"], seen["inspect"][1]["step"]) == ("unsealed", 4)
    assert (
        "at step 3" in Path("refreshed.html").read_text()
        and "unsealed" not in Page(Path("run/report.html").read_text()).text
    )
    text, charts = shown("live.html")
    assert "unsealed" in text and "at step 4" in text and "nothing on this page has been verified" in text
    assert all(any(part in title for title in charts) for part in ("varied", "restless", "KL", "Entropy", "Truncat"))
