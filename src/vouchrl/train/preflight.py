"""The quick audit that a recipe's run starts with."""

import json
import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from vouchrl.audit import environment, grader, inputs
from vouchrl.audit.findings import Audit
from vouchrl.audit.formats import Format
from vouchrl.audit.subject import Subject, Task
from vouchrl.core.errors import CheckFailed, Fault, one_line
from vouchrl.core.limits import GRADER_MIB
from vouchrl.envs.data import DataEnvironment
from vouchrl.evidence.files import new_folder
from vouchrl.grading.pool import GraderPool
from vouchrl.grading.process import Grader, ProcessGrader
from vouchrl.gym.remote import RemoteEnvironment
from vouchrl.report.results import write_result
from vouchrl.runs.advantages import weights_of
from vouchrl.train.planning import Setup

_SECONDS = 60.0
_CALL_SECONDS = 60.0
_FAILURES = ("crash", "hang", "memory", "non_finite", "wrong_count")

log = logging.getLogger(__name__)


def audited(setup: Setup) -> dict[str, Any]:
    """The audit's result, for the run's record. Raises if it found a fault that training would meet."""
    log.info("auditing the reward; --no-audit skips this")
    server = setup.environment
    if isinstance(server, RemoteEnvironment):
        audit, target = environment.EnvironmentAudit(server, environment.QUICK, _SECONDS).run(), str(server.endpoint)
    else:
        audit, target = _audit_graders(setup), " + ".join(server.reward_names)
    result = {**audit.as_json(), "target": target}
    if stopping := [finding for finding in audit.findings if finding.stops_training]:
        out = Path(setup.args.output_dir)
        kept = write_result(new_folder(None, out.with_name(f"{out.name}-audit")), "audit", result, audit.trials)
        # A grader that only breaks is a fault like those that training stops on. One that pays wrongly fails a check.
        wrong = [finding for finding in stopping if finding.kind not in _FAILURES]
        first = (wrong or stopping)[0]
        raise (CheckFailed if wrong else Fault)(
            f"the audit found a fault: {first.message}, as with {one_line(json.dumps(first.example), 200)}; "
            f"see {kept['report']}, or train anyway with --no-audit"
        )
    for finding in audit.findings:
        if finding.severity == "fault":
            log.warning("the audit found a fault that does not stop this run: %s", finding.message)
    for why in audit.undecided:
        log.warning("the audit is inconclusive: %s", why)
    return result


def _audit_graders(setup: Setup) -> Audit:
    data, env, tokenizer = setup.environment, setup.recipe.env, setup.model.tokenizer
    assert isinstance(data, DataEnvironment)
    split = data.training
    column = inputs.find_answer_column(data.graders, split.rows[0], split.source, env.answer_column)
    pairs = enumerate(zip(split.prompts, split.rows, strict=True), 1)
    tasks = [Task(number, prompt, row, row.get(column or "")) for number, (prompt, row) in pairs]

    def encode(text: str) -> list[int]:
        return [*tokenizer(text, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id or 0]

    with ExitStack() as stack:

        def apart(own: Grader) -> Grader:
            """A process for the audit alone, so that its probes leave no state in the run's."""
            if not isinstance(own, ProcessGrader | GraderPool):
                return own
            limits: dict[str, Any] = {"timeout": env.timeout or _CALL_SECONDS, "memory": int(4 * GRADER_MIB * 2**20)}
            return stack.enter_context(closing(ProcessGrader(own.source, own.name, retries=0, quiet=True, **limits)))

        graders = [apart(own) for own in data.graders]
        subject = Subject(graders, weights_of(vars(setup.args), len(graders)), _SECONDS, encode)
        wrap = None if env.answer_format is None else Format.of(env.answer_format)
        return grader.GraderAudit(subject, tasks, column, grader.QUICK, wrap).run()
