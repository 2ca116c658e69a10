"""The grader audit on cases of publicly reported faults and on sound graders, beside falsepass on the same files."""

import argparse
import json
import shutil
import sys
import tomllib
from pathlib import Path

from audit import falsepass, ours

CASES = Path(__file__).parent.parent / "tests" / "graders"

AS_TRL = """
each = score


def score(completions, data_source, ground_truth, extra_info, **_):
    texts = [text if isinstance(text, str) else text[-1]["content"] for text in completions]
    results = map(each, data_source, texts, ground_truth, extra_info)
    return [result["score"] if isinstance(result, dict) else result for result in results]
"""


def in_trl_form(folder: Path) -> Path:
    """falsepass does not take verl's graders, so it gets a wrapper, and the reference in a column of its own."""
    if "solution_str" not in (source := (folder / "rewards.py").read_text()):
        return folder
    (own := folder / "as-trl").mkdir()
    (own / "rewards.py").write_text(source + AS_TRL)
    rows = [json.loads(line) for line in (folder / "data.jsonl").read_text().splitlines()]
    rows = [{"extra_info": {}, **row.pop("reward_model", {}), **row} for row in rows]
    (own / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["first", "second", "third", "fourth"], help="a folder of tests/graders")
    parser.add_argument("out", type=Path, help="a folder for the results; those that it has are not computed again")
    parser.add_argument("--falsepass", type=Path, help="where `pip install --target` put falsepass")
    options = parser.parse_args()
    tools = {"vouchrl": ours}
    if options.falsepass:
        tools["falsepass"] = lambda folder: falsepass(in_trl_form(folder), options.falsepass.absolute())
    cases = {
        path.parent: json.loads(path.read_text())["verdict"]
        for path in sorted(CASES.glob(f"{options.set}/*/expect.json"))
    }
    sound = {case.name for case, verdict in cases.items() if verdict == "pass"}
    labels = tomllib.loads(Path(__file__).with_name("reported_labels.toml").read_text())
    for tool, run in tools.items():
        flagged = set()
        for case, expected in cases.items():
            (folder := options.out.absolute() / case.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(case / "grader.py", folder / "rewards.py")
            shutil.copy(case / "data.jsonl", folder)
            if not (file := folder / f"{tool}.json").exists():
                file.write_text(json.dumps(run(folder)))
            result = json.loads(file.read_text())
            print(f"{case.name}: expected {expected}, {tool} says {result['verdict']}", file=sys.stderr, flush=True)
            if result["verdict"] == "fail" or (expected == "note" and result.get("notes")):
                flagged.add(case.name)
        found = flagged & set(labels[tool][options.set])
        print(
            f"{tool}: shows the reported fault in {len(found)} of {len(cases) - len(sound)} graders, flags "
            f"{len(flagged - sound - found)} more for something else, and fails {len(flagged & sound)} of {len(sound)} "
            "sound ones"
        )


if __name__ == "__main__":
    main()
