"""`vouchrl demo`, `train` and `eval`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from vouchrl.cli.evidence import Sign
from vouchrl.cli.output import Encoding, JsonFlag, Result, respond
from vouchrl.evidence.findings import outcome_of_audit
from vouchrl.runs.alarms import alarm_text

RecipePath = Annotated[Path, typer.Argument(help="A recipe in TOML.", show_default=False)]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder.", show_default="runs/NAME")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the recipe.")]
GymUrl = Annotated[list[str] | None, typer.Option(metavar="URL", help="Use this server. Repeat for replicas.")]
SdkPython = Annotated[str | None, typer.Option(metavar="PATH", help="The Python for a shipped server, as env.python.")]

_NO_SIGNAL = (
    "No step had signal: the replies of every group scored alike, so the rewards taught the model nothing. "
    "`vouchrl inspect` shows what it said."
)


def _score_line(label: str, score: Result) -> str:
    if score["mean"] is None:
        return f"  {label:<14}none"
    interval = "  (95%: {:.3f} to {:.3f})".format(*score["interval"]) if score["interval"] else ""
    answer = f"  always {score['answer'][:40]!r}" if "answer" in score else ""
    return f"  {label:<14}{score['mean']:.3f}{interval}{answer}"


def _heading(score: Result) -> str:
    if score["held_out"] or score["trained_on"] == score["episodes"]:
        return f"{'Held-out' if score['held_out'] else 'Training'} reward on {score['episodes']} tasks:"
    return f"Reward on {score['episodes']} tasks, of which {score['trained_on']} are training tasks:"


def _describe_run(result: Result) -> str:
    scores, checks = result["eval"], result["checks"]
    lines = [] if result["has_signal"] else [_NO_SIGNAL]
    lines += [
        f"{'Trained to' if result['status'] == 'finished' else 'Stopped at'} step {result['step']}. "
        f"The model is in {result['checkpoint']}"
    ]
    lines += [alarm_text(alarm, Path(result["out"])) for alarm in result["alarms"]]
    if result.get("verdict") == "fail" and result["status"] == "stopped":
        lines.append('To train on in spite of the alarm, set watch.on_alarm to "warn".')
    if "episodes" in scores["after"]:
        lines.append(_heading(scores["after"]))
        labels = {"before": "before", "after": "after", "constant": "best constant"}
        lines += [_score_line(label, scores[name]) for name, label in labels.items()]
    lines.append(f"The audit of the reward: {outcome_of_audit(result['audit'])}.")
    lines.append(f"Checked the tokens of {checks['episodes']} episodes, and {checks['logprobs']} log-probabilities.")
    lines += [f"  {count} not checked: {reason}" for reason, count in checks["logprobs_not_checked"].items()]
    check = f"Open {result['report']}, or check" if result["report"] else "Check"
    lines.append(f"{check} the run with: vouchrl verify {shlex.quote(result['out'])}")
    return "\n".join(lines)


def _describe_plan(plan: Result) -> str:
    """The opening goes to standard error, so that standard output stays one JSON object."""
    typer.echo(f"An episode begins like this:\n{plan['opening']}", err=True)
    return json.dumps(plan, indent=2)


def _describe_score(result: Result) -> str:
    lines = [_heading(result), _score_line("model", result), _score_line("best constant", result["constant"])]
    if "pass_at" in result:
        lines.append(f"Of {result['samples']} samples each, where a reward of {result['solved_at']:g} solves a task:")
        lines += [f"  {'pass@' + k:<14}{share:.3f}" for k, share in result["pass_at"].items()]
    return "\n".join(lines)


def demo(out: Out = None, set_: Set = None, sdk_python: SdkPython = None, as_json: JsonFlag = False) -> None:
    """Teach a small real model to label issues. It needs no GPU."""
    from vouchrl.train import api

    respond(lambda: api.run(api.DEMO_RECIPE, out=out, set=set_ or (), sdk_python=sdk_python), _describe_run, as_json)


def train(
    recipe: RecipePath,
    out: Out = None,
    set_: Set = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and one prompt; load no weights.")] = False,
    gym_url: GymUrl = None,
    encoding: Encoding = None,
    checkpoint_interval: Annotated[
        int | None, typer.Option(metavar="N", help="Steps between checkpoints.", show_default="64")
    ] = None,
    stop_after_step: Annotated[int | None, typer.Option(metavar="N", help="Seal a checkpoint there, and stop.")] = None,
    resume_from_checkpoint: Annotated[
        Path | None, typer.Option(help="Resume from this one.", show_default="the newest valid")
    ] = None,
    start_from: Annotated[
        Path | None, typer.Option(metavar="CHECKPOINT", help="Begin a new run there, with other settings or rewards.")
    ] = None,
    extend: Annotated[bool, typer.Option("--extend", help="Allow more steps than the run began with.")] = False,
    no_audit: Annotated[bool, typer.Option("--no-audit", help="Skip the reward's audit, and record that.")] = False,
    probe: Annotated[bool, typer.Option("--probe", help="On several ranks, probe the fabric first.")] = False,
    sdk_python: SdkPython = None,
    sign: Sign = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a model with GRPO. The same command again resumes the run."""
    from vouchrl.train import api

    def work() -> Result:
        return api.run(
            recipe,
            gym_url or None,
            out=out,
            set=set_ or (),
            encoding=encoding,
            dry_run=dry_run,
            checkpoint_interval=checkpoint_interval,
            stop_after_step=stop_after_step,
            resume_from_checkpoint=resume_from_checkpoint,
            start_from=start_from,
            extend=extend,
            no_audit=no_audit,
            probe=probe,
            sign=sign,
            sdk_python=sdk_python,
        )

    respond(work, _describe_plan if dry_run else _describe_run, as_json)


def evaluate(
    recipe: RecipePath,
    model: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="A model, checkpoint, run or Hub name.", show_default="the recipe's"),
    ] = None,
    set_: Set = None,
    gym_url: GymUrl = None,
    encoding: Encoding = None,
    samples: Annotated[int | None, typer.Option(metavar="K", help="Sample K replies to each task, for pass@k.")] = None,
    solved_at: Annotated[
        float | None, typer.Option(metavar="REWARD", help="The reward that solves a task.", show_default="the highest")
    ] = None,
    sdk_python: SdkPython = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a model on a recipe's held-out tasks."""
    from vouchrl.train import api

    def work() -> Result:
        options: Result = {"model": model, "encoding": encoding, "samples": samples, "solved_at": solved_at}
        return api.evaluate(recipe, gym_url or None, set=set_ or (), sdk_python=sdk_python, **options)

    respond(work, _describe_score, as_json)
