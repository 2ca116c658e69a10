"""Audit NeMo Gym's resources servers on their own example tasks, with no setting for any of them.

    python benchmarks/nemo_gym.py PYTHON [NAME ...] [--out DIR]

PYTHON is one that has the package `nemo-gym` and the servers' own requirements.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from vouchrl import VouchError
from vouchrl.audit import audit_env

SERVE = Path(__file__).parents[1] / "examples/nemo_gym/serve.py"
SERVERS = """
    arc_agi calendar circle_count citation_if equivalence_rule format_verification gpqa_diamond graphwalks hotpotqa_qa
    indirect_prompt_injection math_advanced_calculations math_proof_judgement mrcr proof_genselect ruler spartqa
    string_match structeval structured_outputs workplace_assistant xlam_fc
""".split()  # noqa: SIM905


def audited(python: str, name: str, out: Path) -> str:
    with (out / f"{name}.log").open("w") as log:
        server = subprocess.Popen([python, SERVE, name], stdout=subprocess.PIPE, stderr=log, text=True)
    with server:
        try:
            url, data = server.stdout.readline().strip(), server.stdout.readline().strip()
            result = audit_env(url, nemo_gym=True, data=data, out=out / name) if url else None
        except VouchError as error:
            return f"not audited: {error}"
        finally:
            server.kill()
    if result is None:
        return "it did not start"
    lines = [f"{result['verdict']}, in {result['calls']} episodes, with references from {result['answer_column']}"]
    for one in result["findings"]:
        lines += [f"  {one['severity']} [{one['kind']}]: {one['message']}", f"    {json.dumps(one['example'])[:400]}"]
    return "\n".join([*lines, *(f"  undecided: {why}" for why in result["undecided"])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("names", nargs="*", default=SERVERS)
    parser.add_argument("--out", type=Path, help="a folder to keep the records in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (out := args.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in args.names:
            print(f"{name}: {audited(args.python, name, out)}", flush=True)


if __name__ == "__main__":
    main()
