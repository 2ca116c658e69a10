"""The plan: what a run is `bound` to, which a resume must keep, and what is only `recorded`, which it may change."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vouchrl.core.errors import CheckFailed, require_format
from vouchrl.evidence.canonical import digest, parse
from vouchrl.evidence.files import is_plain_file
from vouchrl.runs.layout import PLAN, PLAN_FORMAT

Plan = dict[str, Any]
Changes = dict[str, list[Any]]
"""For each name, its old value and its new one."""

LENGTH = ("grpo.max_steps", "grpo.num_train_epochs")
"""The bound settings that `--extend` may raise."""

_MOST_NAMED = 5


def read_plan(run: Path) -> Plan:
    if not is_plain_file(run / PLAN):
        raise CheckFailed(f"{PLAN} is missing")
    try:
        plan = parse((run / PLAN).read_bytes())
        version = plan["format"]
    except (ValueError, LookupError) as error:
        raise CheckFailed(f"{PLAN} is damaged") from error
    require_format(run / PLAN, version, PLAN_FORMAT)
    return plan


def origin(plan: Plan) -> str:
    """Where the ledger's chain starts. Equal runs in other places share it, and so have equal ledgers."""
    return digest(plan["bound"])


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    return {name: [old.get(name), new.get(name)] for name in {**new, **old} if old.get(name) != new.get(name)}


def is_extension(name: str, old: Any, new: Any) -> bool:
    return name in LENGTH and 0 < old < new


def in_words(changes: Changes) -> str:
    def change(name: str, old: Any, new: Any) -> str:
        was, now = json.dumps(old), json.dumps(new)
        if max(len(was), len(now)) > 60 or re.search("[0-9a-f]{64}", was + now):
            return f"{name} is different"
        return f"{name} was {was} and is now {now}"

    named = [change(name, *values) for name, values in list(changes.items())[:_MOST_NAMED]]
    return ", ".join(named) + (f", and {len(changes) - len(named)} more" if len(changes) > len(named) else "")
