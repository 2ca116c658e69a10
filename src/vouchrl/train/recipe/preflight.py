"""The quick audit that a recipe's run starts with."""

import json
import logging
from pathlib import Path
from typing import Any

from vouchrl.core.errors import CheckFailed, Fault, nearest, one_line
from vouchrl.evidence.files import new_folder
from vouchrl.report.results import write_result
from vouchrl.train.recipe.planning import Setup

_FAILURES = ("crash", "hang", "memory", "non_finite", "wrong_count")
_WORTH_A_WARNING = ("dead_term", "prompt_graded", "rejects_lines", "repeats", "tolerance")

log = logging.getLogger(__name__)


def audited(setup: Setup) -> dict[str, Any]:
    """The audit's result, for the run's record. Raises if it found a fault that training would meet."""
    log.info("auditing the reward; --no-audit skips this")
    audit, target = setup.tasks.audit(setup.args)
    accepted = setup.tasks.env.accept_findings
    audit.accept(accepted)
    for name in sorted(set(accepted) - {finding.kind for finding in audit.findings}):
        found = [finding.kind for finding in audit.findings]
        log.warning("env.accept_findings names %r, which the audit did not find%s", name, nearest(name, found))
    result = {**audit.as_json(), "target": target}
    if stopping := [finding for finding in audit.findings if finding.stops_training]:
        out = Path(setup.args.output_dir)
        kept = write_result(new_folder(None, out.with_name(f"{out.name}-audit")), "audit", result, audit.trials)
        # A grader that only breaks is a fault like those that training stops on. One that pays wrongly fails a check.
        wrong = [finding for finding in stopping if finding.kind not in _FAILURES]
        first, kinds = (wrong or stopping)[0], [*accepted, *(finding.kind for finding in stopping)]
        raise (CheckFailed if wrong else Fault)(
            f"the audit found a fault: {first.message}, as with {one_line(json.dumps(first.example), 200)}; "
            f"see {kept['report']}. To train anyway, set env.accept_findings = {json.dumps(kinds)}, "
            "or skip the audit with --no-audit"
        )
    for finding in audit.findings:
        if finding.accepted:
            log.warning("the recipe accepts this finding of the audit: %s [%s]", finding.message, finding.kind)
        elif finding.severity == "fault":
            log.warning("the audit found a fault that does not stop this run: %s [%s]", finding.message, finding.kind)
        elif finding.kind in _WORTH_A_WARNING:
            log.warning("the audit notes: %s [%s]", finding.message, finding.kind)
    for term in result.get("terms", []):
        log.info("reward %s", term["line"])
    for why in audit.undecided:
        log.warning("the audit is inconclusive: %s", why)
    return result
