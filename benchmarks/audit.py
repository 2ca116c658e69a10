"""The grader audit over reasoning-gym, TRL's rewards and math-verify, beside falsepass on the same tasks."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import public_graders

LIMIT = 100  # seconds for one tool on one grader


def timed(command: list[Any], folder: Path, **variables: str) -> float:
    began = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=os.environ | variables, start_new_session=True, **quiet) as process:
        try:
            process.wait(LIMIT)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    return time.perf_counter() - began


def ours(folder: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "vouchrl", "audit", "grader", "rewards.py:score", "--data", "data.jsonl"]
    seconds = timed([*command, "--budget", str(LIMIT - 25), "--out", "vouchrl"], folder)
    file = folder / "vouchrl" / "result.json"
    result = json.loads(file.read_text()) if file.exists() else {"verdict": "no result", "findings": []}
    faults = [finding for finding in result["findings"] if finding["severity"] == "fault"]
    notes = [finding for finding in result["findings"] if finding["severity"] == "note"]
    return {"seconds": seconds, "verdict": result["verdict"], "faults": faults, "notes": notes}


def falsepass(folder: Path, installed: Path) -> dict[str, Any]:
    """Its runner is called directly, which spares it the virtual environment that its command makes for each audit."""
    (own := folder / "falsepass").mkdir()
    settings = {"id": "local/grader", "framework": "reward", "functions": ["score"]}
    settings |= {"task": str(folder / "rewards.py"), "dataset": str(folder / "data.jsonl")}
    (own / "env.toml").write_text("[env]\n" + "".join(f"{key} = {json.dumps(v)}\n" for key, v in settings.items()))
    seconds = timed([sys.executable, "-P", "-m", "falsepass.runner", own], folder, PYTHONPATH=str(installed))
    file = own / "probe-results.json"
    rows = json.loads(file.read_text())["results"] if file.exists() else []
    failed = [row for row in rows if not (row["passed"] or row.get("same_as_good") or row.get("no_control"))]
    failed = [row for row in failed if row["probe"] != "P12"]  # those are about the data
    return {"seconds": seconds, "verdict": "no result" if not rows else "fail" if failed else "pass", "faults": failed}


def main() -> None:
    from reasoning_gym.factory import DATASETS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the results; those that it has are not computed again")
    parser.add_argument("--falsepass", type=Path, help="where `pip install --target` put falsepass")
    parser.add_argument(
        "--only", nargs="+", default=[*sorted(set(DATASETS) - {"composite"}), *public_graders.TRL, "math-verify"]
    )
    options = parser.parse_args()
    tools = {"vouchrl": ours}
    if options.falsepass:
        tools["falsepass"] = lambda folder: falsepass(folder, options.falsepass.absolute())
    results: dict[str, dict[str, Any]] = {tool: {} for tool in tools}
    for name in options.only:
        (folder := options.out.absolute() / name).mkdir(parents=True, exist_ok=True)
        if not (folder / "data.jsonl").exists():
            public_graders.write(name, folder)
        for tool, run in tools.items():
            if not (file := folder / f"{tool}.json").exists():
                file.write_text(json.dumps(run(folder)))
            results[tool][name] = result = json.loads(file.read_text())
            print(f"{name}: {tool} {result['verdict']} in {result['seconds']:.1f} s", file=sys.stderr, flush=True)
    summarise(results)


def summarise(results: dict[str, dict[str, Any]]) -> None:
    labels = tomllib.loads(Path(__file__).with_name("audit_labels.toml").read_text())
    for tool, own in results.items():
        failed = {name for name, result in own.items() if result["verdict"] == "fail"}
        seconds = sorted(result["seconds"] for result in own.values())
        shown, touched = (failed & set(labels[tool][name]) for name in ("shown", "touched"))
        print(
            f"{tool}: flags {len(failed)} of {len(own)} graders: {len(shown)} with a true fault shown, {len(touched)} "
            f"with one touched, and {len(failed - shown - touched)} with none; "
            f"{sum(seconds):.0f} s in all, median {seconds[len(seconds) // 2]:.1f} s"
        )


if __name__ == "__main__":
    main()
