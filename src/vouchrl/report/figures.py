"""What a page shows of a run's ledger. It is gathered step by step, so a live run reads each step once."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vouchrl.core.prompts import as_text
from vouchrl.core.text import cut
from vouchrl.runs.advantages import is_tied
from vouchrl.runs.ledger import Row, Step, read_lines, read_step
from vouchrl.runs.plans import Plan, groups_of, origin

Points = list[tuple[float, float]]

_LONGEST_TEXT = 2000
_MOST_TURNS = 24
_MOST_GROUPS, _MOST_OF_A_GROUP = 8, 8
_MOST_TASKS, _MOST_LISTED = 200_000, 20
_SOLVED = 0.75  # of the way from the run's lowest reward to its highest


def shown(value: Any, most: int = _LONGEST_TEXT) -> str:
    return cut(as_text(value), most)


@dataclass
class _Task:
    number: int | None
    prompt: str
    lowest: float
    highest: float
    episodes: int = 0


@dataclass
class Figures:
    step: int = 0
    lines: dict[str, Points] = field(default_factory=lambda: defaultdict(list))
    """By step: `reward`, `signal`, `length` and `truncated`, and each term of the reward as `term/NAME`."""
    _tasks: dict[Any, _Task] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    _gap: int = 1

    def catch_up(self, run: Path, plan: Plan, is_live: bool) -> None:
        stops = set(plan["bound"]["model.stop_tokens"])
        for line, position in read_lines(run, origin(plan), is_live):
            if position["step"] > self.step:
                self._add(read_step(run, line, position), stops, groups_of(plan))
                self.step = position["step"]

    def _add(self, step: Step, stops: set[int], planned: int) -> None:
        """The lines leave out the groups that `refill` added, since a batch has more of those the worse it began."""
        groups, rows = defaultdict(list), [row for row in step.episodes if row["group"] < planned]
        for row in step.episodes:
            groups[row["batch"], row["group"]].append(row)
        signals = [not is_tied(row["reward"] for row in own) for own in groups.values()]
        values: dict[str, list[Any]] = {
            "reward": [row["reward"] for row in rows],
            "signal": [signal for (_, group), signal in zip(groups, signals, strict=True) if group < planned],
            "length": [sum(row["mask"]) for row in rows],
            "truncated": [row["end"] == "context" or stops.isdisjoint(row["completion_ids"][-1:]) for row in rows],
            **{f"term/{name}": [row["scores"][name] for row in rows] for name in (rows[0]["scores"] if rows else ())},
        }
        for name, own in values.items():
            if numbers := [value for value in own if value is not None]:
                self.lines[name].append((step.number, statistics.fmean(numbers)))
        for own in groups.values():
            self._add_task(own)
        if groups:
            self._add_group(list(groups.values())[signals.index(True) if any(signals) else 0])

    def _add_task(self, rows: list[Row]) -> None:
        rewards, prompt = [row["reward"] for row in rows if row["reward"] is not None], rows[0]["prompt"]
        text = as_text(prompt if isinstance(prompt, str) else prompt[-1].get("content"))
        key = hash(as_text(prompt)) if rows[0]["task"] is None else rows[0]["task"]
        if rewards and (key in self._tasks or len(self._tasks) < _MOST_TASKS):
            task = self._tasks.setdefault(key, _Task(rows[0]["task"], cut(text, 160), min(rewards), max(rewards)))
            task.lowest, task.highest = min(task.lowest, *rewards), max(task.highest, *rewards)
            task.episodes += len(rewards)

    def _add_group(self, rows: list[Row]) -> None:
        """Keep the newest group, and earlier ones at even gaps."""
        groups = self.groups
        if len(groups) > 1 and groups[-1]["step"] - groups[-2]["step"] < self._gap:
            groups.pop()
        if len(groups) == _MOST_GROUPS:
            groups[:], self._gap = groups[::2], self._gap * 2
        groups.append(group_of(rows))

    def tasks(self) -> dict[str, Any] | None:
        """How many tasks no episode solved, and how many every episode did, with those of each that were posed most."""
        if not (tasks := sorted(self._tasks.values(), key=lambda task: -task.episodes)):
            return None
        low, high = min(task.lowest for task in tasks), max(task.highest for task in tasks)
        least = low + _SOLVED * (high - low) if high > low else max(high, 1.0)
        kinds = {
            "Never solved": [task for task in tasks if task.highest < least],
            "Always solved": [task for task in tasks if task.lowest >= least],
        }
        listed = {name: (len(own), own[:_MOST_LISTED]) for name, own in kinds.items()}
        return {"count": len(tasks), "solved_at": least, "kinds": listed}


def group_of(rows: list[Row]) -> dict[str, Any]:
    """Of a large group, the best and the worst episodes."""

    def turns(messages: list[dict[str, Any]]) -> list[tuple[str, str]]:
        said = ((message.get("role"), message.get("tool_calls") or message.get("content", "")) for message in messages)
        return [(shown(role), shown(text)) for role, text in list(said)[:_MOST_TURNS]]

    first, half = rows[0], _MOST_OF_A_GROUP // 2
    prompt = [{"role": "prompt", "content": first["prompt"]}] if isinstance(first["prompt"], str) else first["prompt"]
    ranked = sorted(rows, key=lambda row: row["reward"] or 0, reverse=True)
    episodes = [
        {
            "reward": row["reward"],
            "advantage": row["advantage"],
            "scores": row["scores"],
            "turns": turns(row["messages"]),
        }
        for row in ranked[:half] + ranked[half:][-half:]
    ]
    about = {"step": first["step"], "name": f"{first['batch']}/{first['group']}", "task": first["task"]}
    return {**about, "context": turns(prompt[:-1]), "prompt": turns(prompt[-1:]), "episodes": episodes}
