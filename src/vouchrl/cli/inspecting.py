"""`vouchrl inspect`."""

import io
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from vouchrl.cli.output import JsonFlag, Result, respond
from vouchrl.core.prompts import as_text
from vouchrl.core.text import cut, visible
from vouchrl.runs.alarms import alarm_text

_LONGEST = 600
_NARROWEST = 26


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"


def _said(messages: list[dict[str, Any]], with_roles: bool) -> str:
    texts = [(one.get("role"), as_text(one.get("tool_calls") or one.get("content") or "")) for one in messages]
    return visible(cut("\n".join(f"{role}: {text}" if with_roles else text for role, text in texts), _LONGEST))


def _prompt(episode: Result) -> str:
    prompt = episode["prompt"]
    return _said([{"content": prompt}] if isinstance(prompt, str) else prompt[-1:], False)


def _reply(episode: Result) -> str:
    return _said(episode["messages"], len(episode["messages"]) > 1)


def _scores(episode: Result) -> list[str]:
    terms = episode["scores"] if len(episode["scores"]) > 1 else {}
    figures = {"reward": episode["reward"], **terms, "advantage": episode["advantage"]}
    return [f"{visible(name)} {_number(value)}" for name, value in figures.items()]


def _heading(episode: Result, name: str) -> str:
    return f"Step {episode['step']}, {name}" + ("" if episode["task"] is None else f", task {episode['task']}")


def _side_by_side(group: str, episodes: list[Result]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(file=(out := io.StringIO()), width=shutil.get_terminal_size((120, 0)).columns, color_system=None)
    ranked, across = sorted(episodes, key=lambda one: -(one["reward"] or 0)), max(console.width // _NARROWEST, 1)
    for first in range(0, len(ranked), across):
        table, some = Table(box=box.ASCII2), ranked[first : first + across]
        for episode in some:
            title = Text("\n".join([visible(episode["id"]), *_scores(episode)]))
            table.add_column(title, width=(console.width - 1) // across - 3, overflow="fold")
        table.add_row(*(Text(_reply(episode)) for episode in some))
        console.print(table)
    return f"{_heading(episodes[0], f'group {group}')}:\n{_prompt(episodes[0])}\n{out.getvalue().rstrip()}"


def _describe(result: Result) -> str:
    state = "is unsealed, so it is still going or was killed," if result["status"] == "unsealed" else result["status"]
    lines = [f"{result['path']} {state} " + (f"at step {result['step']}." if result["step"] else "before any step.")]
    lines += [alarm_text(alarm, Path(result["path"])) for alarm in result["alarms"]]
    lines += [f"Note: {visible(text)}." for text in result["limits"]]
    if result["step"] and not result["alarms"]:
        lines.append("No alarm." if result["watched"] else "It was not watched; --regrade computes its alarms.")
    if len(curve := result["curve"]) > 1:
        points = [f"{_number(point['mean'])} at step {point['step']}" for point in curve]
        points[1:-6] = ["..."] if len(points) > 8 else points[1:-6]
        lines.append(f"Held-out reward: {', '.join(points)}.")
    episodes = result["episodes"]
    if result["group"] and episodes:
        lines += ["", _side_by_side(result["group"], episodes)]
    for episode in [] if result["group"] else episodes:
        lines += ["", f"{_heading(episode, 'episode ' + visible(episode['id']))}: {', '.join(_scores(episode))}"]
        lines += [f"  {label:<8}" + text.replace("\n", "\n" + " " * 10) for label, text in
                  [("prompt", _prompt(episode)), ("reply", _reply(episode))]]  # fmt: skip
    if result["more"]:
        lines.append("\nMore episodes match; --limit shows them.")
    return "\n".join(lines if episodes or not result["step"] else [*lines, "No episode matches."])


def inspect(
    run: Annotated[Path, typer.Argument(help="A run's folder. It may still be training.", show_default=False)],
    step: Annotated[int | None, typer.Option(metavar="N", help="Episodes sampled in this step.")] = None,
    task: Annotated[int | None, typer.Option(metavar="N", help="Episodes of this row (from 0) or seed.")] = None,
    group: Annotated[str | None, typer.Option(metavar="BATCH/GROUP", help="One group, side by side.")] = None,
    min_reward: Annotated[float | None, typer.Option(metavar="X", help="Episodes that earned at least this.")] = None,
    max_reward: Annotated[float | None, typer.Option(metavar="X", help="Episodes that earned at most this.")] = None,
    text: Annotated[str | None, typer.Option("--text", help="Episodes with this in a prompt or a reply.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="The most episodes.", show_default="16")] = None,
    regrade: Annotated[
        bool, typer.Option("--regrade", help="Compute the alarms again. This runs the run's grader code.")
    ] = False,
    reward: Annotated[list[str] | None, typer.Option(metavar="FILE.py:NAME", help="A grader to use instead.")] = None,
    gym_url: Annotated[str | None, typer.Option(metavar="URL", help="The server to grade again with.")] = None,
    data: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Data that the run holds no copy of.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's alarms and episodes."""
    from vouchrl.verify.inspection import inspect

    options: dict[str, Any] = {"step": step, "task": task, "group": group, "text": text, "limit": limit}
    options |= {"min_reward": min_reward, "max_reward": max_reward, "regrade": regrade, "gym_url": gym_url}
    respond(lambda: inspect(run, reward=reward or (), data=data or (), **options), _describe, as_json)
