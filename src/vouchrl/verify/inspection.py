"""`inspect`: a run's alarms and episodes, while it trains or afterwards."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vouchrl.core.errors import MALFORMED, CheckFailed, InputError, described
from vouchrl.core.text import StrPath
from vouchrl.evidence.record import RECORD, read_record
from vouchrl.runs import layout
from vouchrl.runs.alarms import read_alarms, read_curve, read_limits
from vouchrl.runs.events import read_events
from vouchrl.runs.plans import read_plan
from vouchrl.runs.search import Query, find_episodes, last_step

DEFAULT_LIMIT = 16

_TOKENS = ("prompt_ids", "completion_ids", "mask", "logprobs", "supports")
_MOST_OF_A_GROUP = 4096


def inspect(
    run: StrPath,
    *,
    step: int | None = None,
    task: int | None = None,
    group: str | None = None,
    min_reward: float | None = None,
    max_reward: float | None = None,
    text: str | None = None,
    limit: int | None = None,
    regrade: bool = False,
    reward: Sequence[str] = (),
    gym_url: str | None = None,
    data: Sequence[StrPath] = (),
) -> dict[str, Any]:
    """The run's alarms, and its episodes that match every filter given. With none, the latest group that had signal.

    `regrade` computes the alarms again from the ledger, which executes the run's graders. `reward`, `gym_url` and
    `data` are as for `verify`.
    """
    folder, query = Path(run), Query(step, task, group, min_reward, max_reward, text)
    if not (folder / layout.PLAN).is_file():
        raise InputError(f"{folder}: {'not a run, since it has no plan.json' if folder.exists() else 'no such folder'}")
    if group is not None and not re.fullmatch(r"[0-9]{1,18}/[0-9]{1,18}", group):
        raise InputError(f"--group takes BATCH/GROUP, the start of an episode's id, such as 12/3; not {group[:40]!r}")
    if limit is not None and limit < 1:
        raise InputError("--limit must be at least 1")
    if (reward or gym_url or data) and not regrade:
        raise InputError("--reward, --gym-url and --data go with --regrade")
    try:
        plan, last = read_plan(folder), last_step(folder)
        if task is not None and plan["env"]["kind"] == "script":
            raise InputError("a script's episodes have no task number; --text finds them by their prompt")
        if query == Query():
            query = _latest_group(folder, last)
        most = limit or (_MOST_OF_A_GROUP if query.group else DEFAULT_LIMIT)
        rows = list(itertools.islice(find_episodes(folder, query), most + 1))
        is_watched = regrade or any("calls" in event for event in read_events(folder, "watch"))
        result = {
            "path": str(folder),
            "status": read_record(folder / RECORD).predicate["status"] if (folder / RECORD).exists() else "unsealed",
            "step": last,
            "watched": is_watched,
            "limits": [] if regrade else [text for _, text in read_limits(folder)],
            "alarms": read_alarms(folder),
            "curve": read_curve(folder),
            "group": query.group,
            "episodes": [
                {**{k: v for k, v in row.items() if k not in _TOKENS}, "tokens": sum(row["mask"])}
                for row in rows[:most]
            ],
            "more": len(rows) > most,
        }
    except MALFORMED as error:
        raise CheckFailed(f"{folder} is malformed ({described(error)}); `vouchrl verify` says more") from error
    if regrade:
        from vouchrl.verify.rewatching import alarms_again

        result["alarms"] = alarms_again(folder, plan, reward, gym_url, data)
    return result


def _latest_group(run: Path, last: int | None) -> Query:
    """A step samples nothing where it trains on an earlier step's batch."""
    for step in range(last or 0, 0, -1):
        if rows := list(find_episodes(run, Query(step))):
            names = [row["id"].rpartition("/")[0] for row in rows]
            telling = (name for name, row in zip(names, rows, strict=True) if row["advantage"])
            return Query(step, group=next(telling, names[0]))
    return Query(0)
