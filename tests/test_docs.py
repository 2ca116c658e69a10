"""The manual's commands, typed in turn. A tiny model stands in for SmolLM2, and runs are cut to two steps."""

import contextlib
import importlib
import json
import os
import pkgutil
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import namespaces
import nccl_logs
import pytest
import recipes
import tiny
from test_promises import PINNED, commands, has_key
from test_triage_import import rest
from typer.testing import CliRunner

from vouchrl.cli import app, output
from vouchrl.lean import toolchain
from vouchrl.native import training

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OF_COMPARED_RUNS = "verdict settings held_out.difference held_out.interval"
NEEDS_NCCL = ("mpirun", "--nnodes")


def typed(page):
    return [line for block in re.findall(r"(?s)```sh\n(.*?)```", page.read_text()) for line in block.splitlines()]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def lay_out(page):
    """The files that the pages speak of as the reader's own."""
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("runs", "audits", "probes"))
    shutil.copytree(tiny.folder(), MODEL)
    for name, code in re.findall(r'(?s)```python title="(.*?)"\n(.*?)```', (ROOT / "docs/extending.md").read_text()):
        Path(name).write_text(code)
    Path("recipe.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", (ROOT / "docs/recipes.md").read_text())[1])
    for name, numbers in {"train.jsonl": range(100, 160), "test.jsonl": range(4)}.items():
        write_rows(name, [{"prompt": f"What is {n} + {n}?", "answer": str(2 * n)} for n in numbers])
    sides = [
        {"completion": str(n + n // 50), "answer": str(n), "expect": ["accept", "reject"][n // 50]} for n in range(80)
    ]
    write_rows("cases.jsonl", sides)
    Path("proofs.jsonl").write_text(re.search(r"(?s)```json\n(.*?)```", (ROOT / "docs/lean.md").read_text())[1])
    Path("nccl.log").write_text(nccl_logs.log())
    Path("later.log").write_text(nccl_logs.log(98))
    if page.parent.name == "checked_run":
        shutil.copytree(page.parent, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs", "elsewhere"))
    if page.name == "verify.md":
        recipes.run(recipes.write(), out="runs/demo")
        for name in ("first", "second"):
            shutil.copytree("runs/demo", f"runs/{name}")
    if page.name == "triage.md":  # gh would ask GitHub
        Path("gh").write_text(f"#!/bin/sh\necho '{json.dumps([rest(1, state='closed', labels=[{'name': 'bug'}])])}'\n")
        Path("gh").chmod(0o755)
        subprocess.run(["git", "init", "--quiet", "../checkout"], check=True)
        git = ["git", "-C", "../checkout", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--message=Begin"], check=True)


class Chat(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": "close_spam"}}]}).encode())

    def log_message(self, *_): ...


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(port, server):
    while True:
        assert server.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)


def shortened(words):
    if not {"train", "eval"} & set(words[:7]) or "verify" in words:
        return words
    settings = [f"model={Path(MODEL).absolute()}", "grpo.per_device_train_batch_size=8"]
    settings += ["grpo.max_steps=2"] * ("--start-from" not in words)
    settings += [
        "grpo.max_completion_length=2",
        *["env.eval_episodes=2"] * any(re.search("triage|desk", w) for w in words),
    ]
    return [*words, *(word for setting in settings for word in ("--set", setting))]


@pytest.fixture
def results(monkeypatch):
    """What the commands would print with `--json`."""
    found = []

    def respond(work, *rest):
        output.respond(lambda: found.append(work()) or found[-1], *rest)

    for name in ("auditing", "evidence", "inspecting", "install", "lean", "native", "probing", "training", "triage"):
        monkeypatch.setattr(importlib.import_module(f"vouchrl.cli.{name}"), "respond", respond)
    return found


@pytest.mark.parametrize(  # test_hacked_run.py runs that example at its full length
    "page",
    [page for page in PAGES if typed(page) and page.parent.name != "hacked_run"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_every_command_runs(page, results, monkeypatch):
    if "vouchrl lean" in "".join(typed(page)) and not toolchain.installed("lean4") and not os.environ.get("CI"):
        pytest.skip("run `vouchrl lean setup` for this page")
    Path("reader").mkdir()
    monkeypatch.chdir("reader")
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path.cwd()), str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("API_KEY", "sesame")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(training, "train", lambda seed, train=training.train: train(seed, steps=20))
    lay_out(page)
    with contextlib.ExitStack() as stack:
        chat = stack.enter_context(HTTPServer(("127.0.0.1", 0), Chat))
        threading.Thread(target=chat.serve_forever, args=[0.05], daemon=True).start()
        stack.callback(chat.shutdown)
        ports = {"8000": free_port(), "8001": free_port(), "8002": free_port(), "8003": chat.server_port}
        for line in typed(page):
            line = re.sub(r"\b800[0-3]\b", lambda port: str(ports[port[0]]), line)
            words = shlex.split(line, comments=True)
            if any(mark in line for mark in NEEDS_NCCL):
                continue
            if words[-1] == "&":
                [server] = stack.enter_context(namespaces.started([words[:-1]]))
                wait_for(int(words[-2]), server)
            elif words[0] == "pip":  # test_install.py installs for real
                subprocess.run([*words, "--dry-run", "--no-deps", "--quiet"], cwd=ROOT, check=True)
            elif words[0] == "make":  # it is what runs this test
                subprocess.run([*words, "--dry-run", "-C", ROOT], check=True, capture_output=True)
            elif words[0] == "vouchrl" and ">" not in words:
                done = CliRunner().invoke(app, shortened(words)[1:], "close_spam\n" * 99, catch_exceptions=False)
                assert done.exit_code == ("# exits 1" in line), f"{line}\n{done.output}"
                name = next(name for name in commands() if words[1 : 1 + len(name.split())] == name.split())
                keys = PINNED["json"][name] if page.name != "watch.md" or name != "compare" else OF_COMPARED_RUNS
                assert "--dry-run" in words or all(has_key(results[-1], key) for key in keys.split()), line
            else:
                command = shlex.join(shortened(words)) if words[0] == "torchrun" else line
                subprocess.run(command, shell=True, check=True, timeout=300)
    if page.parent.name == "checked_run":
        assert "several" in json.dumps(results[0]["findings"]) and results[-2]["replayed_steps"] == 2
        assert "Resumed" in Path("elsewhere/report.html").read_text()


def test_the_reference_has_every_command_and_flag():
    text = (ROOT / "docs/commands.md").read_text()
    registration = re.search("Registration is .*", text)[0]
    for name, flags in commands().items():
        row = re.search(rf"(?m)^\| \[?`{name}[ `].*", text)[0]
        row += registration * ("and registration" in row)
        assert set(re.findall(r"`(--[\w-]+)`", row)) == {flag for flag in flags if flag.startswith("--")} - {"--json"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_each_benchmark_loads_and_is_in_the_manual(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    for script in ROOT.glob("benchmarks/*.py"):
        assert runpy.run_path(str(script))["__doc__"]
        assert (
            script.name in ("arms.py", "peers.py")
            or f"benchmarks/{script.name}" in (ROOT / "docs/benchmarks.md").read_text()
        )


def test_each_function_that_the_architecture_names_exists():
    names = re.findall(r"`((?:train|runs|verify)(?:\.\w+){2,})`", (ROOT / "docs/architecture.md").read_text())
    assert len(names) > 20 and all(callable(pkgutil.resolve_name(f"vouchrl.{name}")) for name in names)
