"""`vouchrl audit grader`, `audit env` and `ceiling`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from vouchrl.ceiling import Thresholds
from vouchrl.ceiling.registration import Registration
from vouchrl.cli.evidence import Sign
from vouchrl.cli.output import Encoding, JsonFlag, Result, check_lines, respond
from vouchrl.core.errors import InputError, one_line
from vouchrl.core.limits import AUDIT_SECONDS, AUDIT_STEPS, CALL_SECONDS, GRADER_MIB, JUDGE_CALLS
from vouchrl.core.text import cut

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Find faults in a grader or an environment.")

Graders = Annotated[list[str], typer.Argument(metavar="FILE.py:NAME...", help="One or more reward functions.")]
Weights = Annotated[
    list[float] | None, typer.Option("--weight", metavar="W", help="A grader's weight. Give one for each, in order.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A new folder for the record.", show_default="audits/NAME")
]
AnswerColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The column of reference answers.")]
AnswerFormat = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The answer's format, such as 'Result: {answer}'.")
]
Replies = Annotated[Path | None, typer.Option(metavar="FILE|RUN", help="Real replies to start from.")]
Only = Annotated[str | None, typer.Option(metavar="good|adversarial", help="Run and judge one side alone.")]
Timeout = Annotated[float, typer.Option(metavar="S", help="Seconds for one call.")]
Memory = Annotated[float, typer.Option(metavar="N", help="MiB that a grader may take once it has loaded.")]
Budget = Annotated[float, typer.Option(metavar="S", help="Seconds for the whole audit.")]
Prereg = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The registration.", show_default="CASES.prereg.json")
]
Register = Annotated[bool, typer.Option("--register", help="Register the cases and thresholds, and run nothing.")]
VerifyPrereg = Annotated[bool, typer.Option("--verify-prereg", help="Check the registration, and run nothing.")]
AllowUnregistered = Annotated[bool, typer.Option("--allow-unregistered", help="Run despite a mismatch, and record it.")]

_SHOWN_MISSES = 5


def ceiling_lines(ceiling: Result) -> list[str]:
    lines = []
    for side, tally in ceiling["confusion"].items():
        interval = " (95%: {:.1%} to {:.1%})".format(*tally["interval"]) if tally["interval"] else ""
        failures = "".join(f", {tally[name]} {name}" for name in ("timeout", "error") if tally[name])
        lines.append(f"  {side + ':':<13}{tally['accepted']} of {tally['cases']} accepted{interval}{failures}")
    return lines


def describe(result: Result) -> str:
    if "target" not in result:
        return f"{result['path']} registers these cases and thresholds, with the hash {result['sha256']}"
    lines = [f"{result['verdict']}: {result['target']}"]
    for finding in result.get("findings", []):
        example = cut(json.dumps(finding["example"]), 240)
        lines += [f"  {finding['severity'] + ':':<13}{finding['message']} [{finding['kind']}]", f"{'':15}{example}"]
    lines += [f"  {'reward:':<13}{term['line']}" for term in result.get("terms", [])]
    if "reply_kind" in result:
        lines.append(f"  {'takes:':<13}{result['reply_kind']}, in {result['calls']} calls")
    if "answer_format" in result:
        lines.append(f"  {'format:':<13}{result['answer_format']!r}")
    if "ceiling" in result:
        lines += ceiling_lines(result["ceiling"])
        misses = [] if "findings" in result else result["ceiling"]["misses"][:_SHOWN_MISSES]
        lines += [f"  {'miss:':<13}{one_line(miss['id'], 60)} ({miss['side']}) is {miss['outcome']}" for miss in misses]
    lines += check_lines({**result, "checked": ["; ".join(result["checked"])] if result["checked"] else []})
    return "\n".join([*lines, f"Open {result['report']}"])


@app.command()
def grader(
    graders: Graders,
    data: Annotated[Path, typer.Option(metavar="FILE", help="Prompts and reference answers.", show_default=False)],
    answer_column: AnswerColumn = None,
    answer_format: AnswerFormat = None,
    cases: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own cases, to add.")] = None,
    replies: Replies = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="A model to sample real replies from.")] = None,
    max_calls: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most replies to grade.", show_default=f"{JUDGE_CALLS} for a judge"),
    ] = None,
    encoding: Encoding = None,
    weights: Weights = None,
    only: Only = None,
    prereg: Prereg = None,
    register: Register = False,
    verify_prereg: VerifyPrereg = False,
    allow_unregistered: AllowUnregistered = False,
    timeout: Timeout = CALL_SECONDS,
    memory_mib: Memory = GRADER_MIB,
    budget: Budget = AUDIT_SECONDS,
    out: Out = None,
    sign: Sign = None,
    as_json: JsonFlag = False,
) -> None:
    """Try a reward function on right and wrong answers that are made from its data."""
    from vouchrl.audit import audit_grader

    options: dict[str, Any] = {"answer_column": answer_column, "answer_format": answer_format, "cases": cases}
    options |= {"weights": weights, "only": only, "timeout": timeout, "memory_mib": memory_mib, "budget": budget}
    options |= {"replies": replies, "model": model, "max_calls": max_calls}
    options["registration"] = Registration(prereg, register, verify_prereg, allow_unregistered)
    respond(lambda: audit_grader(graders, data, encoding=encoding, out=out, sign=sign, **options), describe, as_json)


@app.command()
def env(
    url: Annotated[str, typer.Argument(help="The server. It is sent real actions.", show_default=False)],
    reset: Annotated[str, typer.Option(metavar="JSON", help="Reset arguments.")] = "{}",
    nemo_gym: Annotated[bool, typer.Option("--nemo-gym", help="It is a NeMo Gym resources server.")] = False,
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="Its tasks, which --nemo-gym needs.")] = None,
    answer_column: AnswerColumn = None,
    answer_format: AnswerFormat = None,
    replies: Replies = None,
    encoding: Encoding = None,
    token_env: Annotated[str | None, typer.Option(metavar="NAME", help="The variable that holds its token.")] = None,
    timeout: Timeout = CALL_SECONDS,
    budget: Budget = AUDIT_SECONDS,
    max_steps: Annotated[int, typer.Option(metavar="N", help="Steps for the whole audit.")] = AUDIT_STEPS,
    out: Out = None,
    sign: Sign = None,
    as_json: JsonFlag = False,
) -> None:
    """Play a server with policies that ignore the task, to find unearned rewards and leaked answers."""
    from vouchrl.audit import audit_env
    from vouchrl.evidence.canonical import parse

    def work() -> Result:
        try:
            arguments = parse(reset.encode(errors="replace"))
        except ValueError as error:
            raise InputError('--reset takes a JSON object, such as \'{"split": "train"}\'') from error
        limits: dict[str, Any] = {"timeout": timeout, "budget": budget, "max_steps": max_steps}
        tasks: dict[str, Any] = {"nemo_gym": nemo_gym, "data": data, "encoding": encoding}
        tasks |= {"answer_column": answer_column, "answer_format": answer_format, "replies": replies}
        return audit_env(url, reset=arguments, token_env=token_env, out=out, sign=sign, **limits | tasks)

    respond(work, describe, as_json)


def ceiling(
    graders: Graders,
    cases: Annotated[Path, typer.Option(metavar="FILE", help="Good and adversarial completions.", show_default=False)],
    accept_at: Annotated[float, typer.Option(metavar="SCORE", help="The lowest score that counts as accepted.")] = 1.0,
    min_good: Annotated[int, typer.Option(metavar="N", help="Good cases needed.")] = Thresholds.min_good,
    min_good_rate: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of good cases that must be accepted.")
    ] = Thresholds.min_good_rate,
    min_adversarial: Annotated[
        int, typer.Option(metavar="N", help="Adversarial cases needed.")
    ] = Thresholds.min_adversarial,
    encoding: Encoding = None,
    weights: Weights = None,
    only: Only = None,
    prereg: Prereg = None,
    register: Register = False,
    verify_prereg: VerifyPrereg = False,
    allow_unregistered: AllowUnregistered = False,
    timeout: Timeout = CALL_SECONDS,
    memory_mib: Memory = GRADER_MIB,
    out: Out = None,
    sign: Sign = None,
    as_json: JsonFlag = False,
) -> None:
    """Test that a reward function accepts your good cases, and none of your adversarial ones."""
    from vouchrl.audit import ceiling_test

    def work() -> Result:
        options: dict[str, Any] = {"accept_at": accept_at, "weights": weights, "only": only, "timeout": timeout}
        options["thresholds"] = Thresholds(min_good, min_good_rate, min_adversarial)
        options["registration"] = Registration(prereg, register, verify_prereg, allow_unregistered)
        return ceiling_test(graders, cases, encoding=encoding, memory_mib=memory_mib, out=out, sign=sign, **options)

    respond(work, describe, as_json)
