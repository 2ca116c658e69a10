"""`vouchrl lean setup`, `check` and `ceiling`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from vouchrl.ceiling.judging import parse_side
from vouchrl.ceiling.registration import Registration
from vouchrl.cli import auditing
from vouchrl.cli.evidence import Sign
from vouchrl.cli.output import Encoding, JsonFlag, Result, check_lines, respond
from vouchrl.core.errors import one_line
from vouchrl.core.limits import PROOF_HEARTBEATS, PROOF_MIB, PROOF_SECONDS

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Check Lean 4 proofs.")

Project = Annotated[Path | None, typer.Option(metavar="DIR", help="A lake project, for its toolchain and libraries.")]
NoSandbox = Annotated[bool, typer.Option("--no-sandbox", help="Go on without bubblewrap.")]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Proofs at once.", show_default="by cores and memory")]
Timeout = Annotated[float, typer.Option(metavar="S", help="Seconds for a proof.")]
Memory = Annotated[int, typer.Option(metavar="N", help="MiB for a proof, beyond its imports.")]
Portable = Annotated[bool, typer.Option("--portable", help="Use the portable path, and not the fast worker.")]


def _describe_setup(result: Result) -> str:
    toolchain = result["toolchain"]
    sandbox = "in its sandbox" if toolchain["sandbox"] else "without a sandbox"
    return f"Lean {toolchain['lean']} is ready on the {toolchain['path']} path, {sandbox}."


def _describe_check(result: Result) -> str:
    lines = []
    for row in result["results"]:
        errors = [message["text"] for message in row["messages"] if message["severity"] == "error"]
        axioms = [f"rests on {', '.join(row['axioms'])}"] * bool(row["axioms"])
        why = ": ".join(filter(None, [*row["reasons"], row["detail"], *errors[:1], *axioms]))
        lines.append(f"{row['outcome']:<9}{one_line(str(row['id']), 60)}" + (f"  {one_line(why, 120)}" if why else ""))
    return "\n".join([*lines, f"{result['verdict']}: {result['target']}", *check_lines(result)])


def _describe_ceiling(result: Result) -> str:
    lines = auditing.describe(result).split("\n")
    if excluded := result.get("excluded"):
        lines.insert(-1, f"  {'excluded:':<13}{len(excluded)} proofs that lean itself does not compile")
    for name, figures in result.get("measurements", {}).items():
        if isinstance(figures, dict):
            times = ", ".join(f"p{share} {figures[f'p{share}_ms']:.0f} ms" for share in (50, 90, 99))
            lines.insert(-1, f"  {name.replace('_', ' ')}: {figures['proofs_per_second']:.1f} proofs a second; {times}")
    return "\n".join(lines)


@app.command()
def setup(
    project: Project = None, no_sandbox: NoSandbox = False, portable: Portable = False, as_json: JsonFlag = False
) -> None:
    """Install Lean from conda-forge, unless a project brings its own, and test the verifier with it."""
    from vouchrl.lean import api

    respond(lambda: api.setup(project, sandbox=not no_sandbox, portable=portable), _describe_setup, as_json)


@app.command()
def check(
    cases: Annotated[Path, typer.Argument(help="Rows with a statement and a completion.", show_default=False)],
    statements: Annotated[
        bool, typer.Option("--statements", help="Check only the statements, to find bad rows.")
    ] = False,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT", help="Allow statement_axioms, native_decide or restated_answers. Repeat for several."
        ),
    ] = None,
    literal_answers: Annotated[
        bool, typer.Option("--literal-answers", help="Accept only a literal in an answer hole.")
    ] = False,
    max_heartbeats: Annotated[
        int, typer.Option(metavar="N", help="The most that a file may set maxHeartbeats to; 0 for no cap.")
    ] = PROOF_HEARTBEATS,
    encoding: Encoding = None,
    timeout: Timeout = PROOF_SECONDS,
    workers: Workers = None,
    memory_mib: Memory = PROOF_MIB,
    project: Project = None,
    no_sandbox: NoSandbox = False,
    portable: Portable = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the workers on this Ray cluster.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder for a record.")] = None,
    sign: Sign = None,
    as_json: JsonFlag = False,
) -> None:
    """Check completions as proofs of their statements."""
    from vouchrl.lean import api

    options: dict[str, Any] = {"timeout": timeout, "workers": workers, "memory_mib": memory_mib}
    options |= {"sandbox": not no_sandbox, "encoding": encoding, "portable": portable, "statements": statements}
    options |= {"allow": allow or (), "literal_answers": literal_answers, "max_heartbeats": max_heartbeats}
    respond(lambda: api.check(cases, project, out=out, sign=sign, ray=ray, **options), _describe_check, as_json)


@app.command()
def ceiling(
    cases: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own cases, to add.")] = None,
    harvest: Annotated[int | None, typer.Option(metavar="N", help="Theorems to sample from Lean's library.")] = None,
    proofs: Annotated[str | None, typer.Option(metavar="FILE|NAME", help="A file or Hub data set of proofs.")] = None,
    proofs_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of --proofs that has whole proofs.")
    ] = None,
    part: Annotated[str, typer.Option("--slice", metavar="FIRST:END", help="The rows of --proofs to use.")] = "0:500",
    revision: Annotated[str | None, typer.Option(metavar="REV", help="The Hub revision of --proofs.")] = None,
    encoding: Encoding = None,
    only: auditing.Only = None,
    skip_ablation: Annotated[
        list[str] | None, typer.Option(metavar="compile-only|gate-off", help="An ablation to skip.")
    ] = None,
    measure_only: Annotated[bool, typer.Option("--measure-only", help="Measure speed and memory alone.")] = False,
    skip_measure: Annotated[bool, typer.Option("--skip-measure", help="Measure nothing.")] = False,
    measure_import: Annotated[
        list[str] | None, typer.Option(metavar="MODULE", help="Measure with this imported.")
    ] = None,
    exploratory: Annotated[
        bool,
        typer.Option("--exploratory", help="Run fewer cases without the lock, and mark the record as exploratory."),
    ] = False,
    lock_wait_s: Annotated[float, typer.Option(metavar="S", help="How long to wait for another run.")] = 600,
    max_wall_s: Annotated[float, typer.Option(metavar="S", help="Seconds for the whole test.")] = 3600,
    prereg: Annotated[Path | None, typer.Option(metavar="FILE", help="A registration.", show_default="ours")] = None,
    register: auditing.Register = False,
    verify_prereg: auditing.VerifyPrereg = False,
    allow_unregistered: auditing.AllowUnregistered = False,
    timeout: Timeout = PROOF_SECONDS,
    workers: Workers = None,
    memory_mib: Memory = PROOF_MIB,
    project: Project = None,
    no_sandbox: NoSandbox = False,
    portable: Portable = False,
    out: auditing.Out = None,
    sign: Sign = None,
    as_json: JsonFlag = False,
) -> None:
    """Test the verifier itself on known-good proofs and on cheats, and measure it."""
    from vouchrl.lean import api
    from vouchrl.lean.ceiling import Options

    def work() -> Result:
        protocol = Options(
            cases=cases, harvest=harvest, proofs=proofs, proofs_column=proofs_column, slice=part, revision=revision,
            only=parse_side(only), skip_ablations=skip_ablation or (), measure_only=measure_only,
            skip_measure=skip_measure, measure_imports=measure_import or (), exploratory=exploratory,
            lock_wait_s=lock_wait_s, max_wall_s=max_wall_s, encoding=encoding,
            registration=Registration(prereg, register, verify_prereg, allow_unregistered),
        )  # fmt: skip
        options: dict[str, Any] = {
            "timeout": timeout,
            "workers": workers,
            "memory_mib": memory_mib,
            "portable": portable,
        }
        return api.ceiling(protocol, project, out=out, sign=sign, sandbox=not no_sandbox, **options)

    respond(work, _describe_ceiling, as_json)
