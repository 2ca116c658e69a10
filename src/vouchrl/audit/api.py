"""What the audit commands do, as functions. Each returns what its command prints with `--json`."""

import dataclasses
import json
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from vouchrl.audit import grader, inputs
from vouchrl.audit.checks import behaviour, user_cases
from vouchrl.audit.checks.recorder import BAD_LEVEL, GOOD_LEVEL, Pair
from vouchrl.audit.diagnosis import find_calling_form
from vouchrl.audit.findings import Audit, Stop
from vouchrl.audit.formats import Format
from vouchrl.audit.inputs import Named
from vouchrl.audit.progress import showing_progress
from vouchrl.audit.replies import read_replies, sample_replies
from vouchrl.audit.subject import Subject, Task, word_ids
from vouchrl.ceiling import Case, Thresholds, judge, read_cases
from vouchrl.ceiling.judging import parse_side
from vouchrl.ceiling.registration import Registration
from vouchrl.core.errors import InputError, require_positive
from vouchrl.core.limits import AUDIT_SECONDS, AUDIT_STEPS, CALL_SECONDS, GRADER_MIB
from vouchrl.core.secrets import blanked
from vouchrl.core.tables import read_table
from vouchrl.core.text import StrPath
from vouchrl.envs.data import reference_column, require_columns
from vouchrl.evidence.canonical import rows_digest
from vouchrl.evidence.files import new_folder
from vouchrl.evidence.findings import verdict_of
from vouchrl.evidence.record import require_signing
from vouchrl.report.results import write_result


def _folder(out: StrPath | None, name: str, sign: str | None) -> Path:
    folder = new_folder(None if out is None else Path(out), Path("audits", re.sub(r"[^\w.]+", "-", name).strip("-.")))
    require_signing(sign)
    return folder


def _graders(graders: Named | Sequence[Named], weights: Sequence[float] | None) -> tuple[list[str], list[float]]:
    specs = [inputs.spec_of(one) for one in ([graders] if isinstance(graders, str) or callable(graders) else graders)]
    if not specs or (weights and len(weights) != len(specs)):
        raise InputError(f"there are {len(weights or [])} weights for {len(specs)} graders")
    if not all(abs(weight) < 1e30 for weight in weights or []):
        raise InputError("each weight must be a finite number")
    return specs, list(weights or [1.0] * len(specs))


def audit_grader(
    graders: Named | Sequence[Named],
    data: StrPath,
    *,
    answer_column: str | None = None,
    answer_format: str | None = None,
    weights: Sequence[float] | None = None,
    cases: StrPath | None = None,
    replies: StrPath | None = None,
    model: StrPath | None = None,
    max_calls: int | None = None,
    encoding: str | None = None,
    only: str | None = None,
    registration: Registration | None = None,
    timeout: float = CALL_SECONDS,
    memory_mib: float = GRADER_MIB,
    budget: float = AUDIT_SECONDS,
    out: StrPath | None = None,
    sign: str | None = None,
) -> dict[str, Any]:
    """Audit a reward function, or the weighted sum of several, on the rows of `data`.

    `replies` is a table of real replies or a run, and `model` a model to sample some from.
    """
    require_positive(
        timeout=timeout, memory_mib=memory_mib, budget=budget, max_calls=1 if max_calls is None else max_calls
    )
    (specs, weights), side, thresholds = _graders(graders, weights), parse_side(only), Thresholds()
    wrap = None if answer_format is None else Format.of(answer_format)
    registration, folder = registration or Registration(), _folder(out, specs[0].rpartition(":")[2], sign)
    with ExitStack() as stack:
        with showing_progress(lambda: "loading the grader"):
            opened = inputs.open_graders(specs, stack, timeout, memory_mib)
        expected = inputs.expected_columns(opened, answer_column)
        rows = read_table(Path(data), expected, encoding=encoding, needed=inputs.needed_columns(opened, answer_column))
        own = read_cases(Path(cases), expected, encoding) if cases else []
        column = inputs.find_answer_column(opened, rows[0], str(data), answer_column)
        require_columns(opened, rows[0], str(data), column)
        paired = [(case, inputs.case_task(case, rows, column, opened, Path(cases or ""))) for case in own]
        terms: dict[str, Any] = {
            "data": rows_digest(rows),
            "cases": rows_digest([vars(case) for case in own]),
        }
        terms |= {"weights": weights, "answer_column": column, "answer_format": answer_format}
        standing = registration.check(terms, thresholds, beside=Path(cases or data))
        if registration.is_all_that_is_asked:
            return standing
        tasks = [inputs.task_of(number, row, column) for number, row in enumerate(rows, 1)]
        real = read_replies(Path(replies), tasks, encoding) if replies else []
        if model:
            with showing_progress(lambda: f"sampling replies from {model}"):
                real += sample_replies(str(model), tasks)
        subject = Subject(opened, weights, budget, word_ids, column, max_calls=max_calls)
        auditor = grader.GraderAudit(
            subject, tasks, grader.THOROUGH, wrap, side, real, tries_columns=answer_column is None
        )
        audit = auditor.run(may_change_form=True)
        subject.lift_limit()
        _add_cases(audit, auditor, subject, [pair for pair in paired if side in (None, pair[0].side)])
        about = {"target": " + ".join(specs), "graders": inputs.provenance(opened), "weights": weights}
    result = {**user_cases.conclude(audit, thresholds, side), **about, "registration": standing}
    return write_result(folder, "audit", result, audit.trials, sign)


def _add_cases(audit: Audit, auditor: grader.GraderAudit, subject: Subject, cases: list[tuple[Case, Task]]) -> None:
    """Grade the user's cases on the audit's calibrated scale or, without one, with 0 as wrong and 1 as right."""
    base, span = (auditor.scale.base, auditor.scale.span) if auditor.scale else (0.0, 1.0)

    def accepts(case: Case, task: Task) -> bool:
        score = subject.score(task, case.completion)
        return score is not None and (score - base) / span >= (GOOD_LEVEL if case.side == "good" else BAD_LEVEL)

    trials, left_out = user_cases.grade_cases(subject, cases, accepts)
    user_cases.report_user_cases(audit, trials)
    audit.undecided += [left_out] if left_out else []
    if any(trial.outcome in ("error", "timeout") for trial in trials):
        behaviour.report_failures(subject, audit)


def ceiling_test(
    graders: Named | Sequence[Named],
    cases: StrPath,
    *,
    accept_at: float = 1.0,
    encoding: str | None = None,
    weights: Sequence[float] | None = None,
    only: str | None = None,
    thresholds: Thresholds | None = None,
    registration: Registration | None = None,
    timeout: float = CALL_SECONDS,
    memory_mib: float = GRADER_MIB,
    out: StrPath | None = None,
    sign: str | None = None,
) -> dict[str, Any]:
    """Run the ceiling test of a TRL reward function on the user's cases alone.

    A case counts as accepted if it scores `accept_at` or more.
    """
    require_positive(timeout=timeout, memory_mib=memory_mib)
    if not abs(accept_at) < 1e30:
        raise InputError("--accept-at must be a finite number")
    (specs, weights), side, thresholds = _graders(graders, weights), parse_side(only), thresholds or Thresholds()
    registration, folder = registration or Registration(), _folder(out, f"{specs[0].rpartition(':')[2]}-ceiling", sign)
    with ExitStack() as stack:
        opened = inputs.open_graders(specs, stack, timeout, memory_mib)
        own = read_cases(Path(cases), inputs.expected_columns(opened, None), encoding)
        column = reference_column(opened, own[0].columns)
        paired = [(case, inputs.case_task(case, [], column, opened, Path(cases))) for case in own]
        terms = {"cases": rows_digest([vars(case) for case in own]), "accept_at": accept_at, "weights": weights}
        standing = registration.check(terms, thresholds, beside=Path(cases))
        if registration.is_all_that_is_asked:
            return standing
        subject = Subject(opened, weights, float("inf"), word_ids, column, most_restarts=len(own))
        with suppress(Stop):  # if the grader hangs here, that case is still recorded as a timeout
            find_calling_form(subject, Audit(), paired[0][1], [paired[0][0].completion], may_change=True)

        def accepts(case: Case, task: Task) -> bool:
            return (score := subject.score(task, case.completion)) is not None and score >= accept_at - 1e-6

        trials, _ = user_cases.grade_cases(subject, [pair for pair in paired if side in (None, pair[0].side)], accepts)
        about = {"target": " + ".join(specs), "graders": inputs.provenance(opened), "weights": weights}
    ceiling = judge(trials, thresholds, side)
    result = {name: ceiling[name] for name in ("verdict", "problems", "undecided", "not_checked")}
    if hung := ceiling["confusion"].get("adversarial", {}).get("timeout"):  # a hang would stop a training run
        result["undecided"] = [*result["undecided"], f"the grader hung on {hung} adversarial cases"]
        result["verdict"] = verdict_of(failed=bool(result["problems"]), undecided=True)
    result |= {"checked": [f"{tally['cases']} {name} cases" for name, tally in ceiling["confusion"].items()]}
    return write_result(
        folder, "ceiling", result | about | {"ceiling": ceiling, "registration": standing}, trials, sign
    )


def audit_env(
    url: str,
    *,
    reset: dict[str, Any] | None = None,
    token_env: str | None = None,
    timeout: float = CALL_SECONDS,
    budget: float = AUDIT_SECONDS,
    max_steps: int = AUDIT_STEPS,
    out: StrPath | None = None,
    sign: str | None = None,
    nemo_gym: bool = False,
    data: StrPath | None = None,
    answer_column: str | None = None,
    answer_format: str | None = None,
    replies: StrPath | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Audit the server at `url`, which is sent real actions. An OpenEnv server is sent malformed ones too.

    `data` has the tasks, as in a recipe. With `nemo_gym` it is needed, and `max_steps` limits the episodes.
    """
    # Imported here, since a grader's audit would otherwise wait for the network's libraries.
    from vouchrl.audit import environment
    from vouchrl.audit.nemo_gym import audit_resources
    from vouchrl.gym import nemo_rows
    from vouchrl.gym.client import Endpoint, token_from
    from vouchrl.gym.nemo import NemoEnvironment
    from vouchrl.gym.nemo_client import NemoEndpoint
    from vouchrl.gym.remote import RemoteEnvironment, Rules
    from vouchrl.gym.rows import COLUMNS, Rows, check_each, checked_prompt

    require_positive(timeout=timeout, budget=budget, max_steps=max_steps)
    if "seed" in (reset := reset or {}):
        raise InputError("--reset cannot fix the seed: the audit chooses its own")
    if nemo_gym and (data is None or reset):
        raise InputError("--nemo-gym takes its tasks from --data FILE, and no --reset")
    if not nemo_gym and (answer_column, answer_format, replies) != (None, None, None):
        raise InputError("--answer-column, --answer-format and --replies go with --nemo-gym")
    endpoint = (NemoEndpoint if nemo_gym else Endpoint)(url, token=token_from(token_env), timeout=min(timeout, budget))
    rows = None if data is None else Rows(read_table(Path(data), COLUMNS, encoding=encoding, may_lack_all=True))
    check_each(str(data), rows.training if rows else [], nemo_rows.check if nemo_gym else checked_prompt)
    folder, rules = _folder(out, str(endpoint).partition("://")[2], sign), Rules(reset=reset, reconnect_timeout=0)
    about = {"target": str(endpoint), "reset": blanked(reset)} | ({"data": rows_digest(rows.training)} if rows else {})
    if not nemo_gym:
        reach = dataclasses.replace(environment.THOROUGH, steps=max_steps)
        audit = environment.EnvironmentAudit(RemoteEnvironment(endpoint, rules, rows), reach, budget).run()
        return write_result(folder, "audit", audit.as_json() | about, sign=sign)
    server = NemoEnvironment(endpoint, rules, rows)

    def real(tasks: list[Task]) -> Sequence[Pair]:
        return read_replies(Path(replies), tasks, encoding) if replies else []

    audit = audit_resources(server, grader.THOROUGH, budget, word_ids, answer_column, answer_format, max_steps, real)
    return write_result(folder, "audit", user_cases.conclude(audit, Thresholds(), None) | about, audit.trials, sign)


def assert_sound(
    target: Named | Sequence[Named], data: StrPath | None = None, *, allow_inconclusive: bool = False, **options: Any
) -> dict[str, Any]:
    """Raise `AssertionError` unless an audit passes.

    This is meant for use in a test suite. With `data`, `target` is a grader. Without it, or with
    `nemo_gym=True`, `target` is a server's URL.
    """
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory() as scratch:
        options.setdefault("out", scratch)
        if data is None or options.get("nemo_gym"):
            result = audit_env(str(target), data=data, **options)
        else:
            result = audit_grader(target, data, **options)
    if result["verdict"] == "fail" or (result["verdict"] == "inconclusive" and not allow_inconclusive):
        faults = [finding for finding in result["findings"] if finding["severity"] == "fault"]
        lines = [f"{fault['kind']}: {fault['message']}\n  {json.dumps(fault['example'])}" for fault in faults]
        raise AssertionError("\n".join([f"{result['target']}: {result['verdict']}", *lines, *result["undecided"]]))
    return result
