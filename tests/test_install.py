"""Installing from a wheel and from a git URL, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from recipes import vouchrl

from vouchrl.core import extras
from vouchrl.train import compat

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
WITHOUT_EXTRAS = f"import sys; sys.modules.update(dict.fromkeys({sum(extras.EXTRAS.values(), ())}))\n"


def files(package):
    return {path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def installed(*words):
    """The command of the copy in `site`, with no extra to import."""
    code = WITHOUT_EXTRAS + "import vouchrl.cli; assert 'site/' in vouchrl.__file__; vouchrl.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", code, *words, "--json"], env={**os.environ, "PYTHONPATH": "site"}, stdout=subprocess.PIPE
    )
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_is_whole_and_its_core_needs_no_extra(source):
    shutil.copytree(ROOT / "src", "clone/src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, "clone")
    if source == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "./clone"], check=True)
        wanted = origin = str(next(Path().glob("*.whl")).absolute())
    else:
        git = ["git", "-C", "clone", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in ["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=All"]:
            subprocess.run([*git, *words], check=True)
        wanted, origin = f"git+{Path('clone').absolute().as_uri()}", f"git+file://localhost{Path('clone').absolute()}"
        origin += "@" + subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    subprocess.run([*PIP, "install", "--no-deps", "--no-compile", "--target", "site", wanted], check=True)
    assert files(Path("site/vouchrl")) == files(ROOT / "src/vouchrl")
    Path("rewards.py").write_text("def score(completions, **_): return [1.0] * len(completions)")
    Path("data.csv").write_text("prompt,answer\nOne?,1\nTwo?,2\n")
    assert installed("audit", "grader", "rewards.py:score", "--data", "data.csv")[1]["verdict"] == "fail"
    assert installed("probe", "--self-test", "--out", "probe")[0] == installed("verify", "probe")[0] == 0
    assert installed("triage", "play", "--policy", "oracle", "--episodes", "1")[1]["mean"] == pytest.approx(1)
    train, (code, refusal) = installed("doctor")[1]["parts"][0], installed("demo")
    assert not train["present"] and origin in train["fix"] and "[train]" in train["fix"]
    assert code == 2 and refusal["error"].endswith(train["fix"].replace("[train]", "[train,serve]"))


def test_doctor_names_what_is_missing_and_changes_nothing(monkeypatch, tmp_path):
    for name in ("PATH", "VOUCHRL_LEAN_HOME", "VOUCHRL_KEY"):
        monkeypatch.setenv(name, str(tmp_path / "nothing"))
    monkeypatch.setitem(compat.SUPPORTED, "trl", ((9, 1), (9, 2)))
    code, result, _ = vouchrl("doctor")
    fixes = {part["name"]: part["fix"] for part in result["parts"]}
    assert (code, fixes["Lean"], fixes["the train extra"]) == (0, "vouchrl lean setup", "pip install 'trl==9.2.*'")
    assert fixes["gpg"] and fixes["the serve extra"] is None and not list(tmp_path.iterdir())
