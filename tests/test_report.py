"""The report, opened in a real browser."""

import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
import recipes
import sealed
from recipes import vouchrl

TRAP = "</td><script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\">{{ 7*7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def chromium(page, *flags):
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    root = ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", "--headless", *quiet, *root, "--disable-component-update", "--user-data-dir=profile", *flags]
    return subprocess.run(
        [*command, Path(page).absolute().as_uri()], capture_output=True, check=True, timeout=120
    ).stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_two_runs_overlay_and_text_stays_text(server, no_pauses):
    settings = {"env.reset": {"text": TRAP}, "grpo.max_steps": 4}
    recipes.run(recipes.write(f'url = "{server}/say"\neval_episodes = 4'), out="first", set=settings)
    recipes.run(
        recipes.write(), out="second", set={"env.reward": "rewards.py:dies_once", "env.eval_data": "test.jsonl"}
    )
    code, result, _ = vouchrl("report", "first", "second")
    page = Page(chromium(result["path"], "--dump-dom").decode())
    assert code == 0 and TRAP in page.text and page.text.lstrip().startswith("first, second")
    assert not any(tag in ("script", "img", "link") or {"src", "href"} & set(given) for tag, given in page.tags)
    assert [tag for tag, _ in page.tags].count("svg") == 10
    assert {given["class"] for tag, given in page.tags if tag == "g"} == {"run0", "run1"}
    assert ("polyline", "baseline") in [(tag, given.get("class")) for tag, given in page.tags]
    assert all(
        part in page.text for part in ("Groups with signal", "Completion length", "ended its process", "package.trl")
    )
    chromium(result["path"], "--screenshot=page.png")
    assert Path("page.png").stat().st_size > 10_000


def test_a_damaged_run_gets_a_page_with_its_verdict():
    sealed.train("run")
    assert 'class="verdict pass"' in Path("run/report.html").read_text()
    Path("run/ledger/episodes.jsonl").write_text("{}\n")
    code, result, _ = vouchrl("report", "run")
    html = Path(result["path"]).read_text()
    assert (code, result["path"]) == (0, "run/report.html")
    assert 'class="verdict fail"' in html and "ledger/episodes.jsonl was changed" in html


def test_a_report_overwrites_nothing_else():
    sealed.train("run")
    Path("mine.html").write_text("mine")
    assert [vouchrl("report", "run", "--out", out)[0] for out in ("mine.html", "run/page.html", "page.html")] == [
        2,
        2,
        0,
    ]
    assert Path("mine.html").read_text() == "mine"
