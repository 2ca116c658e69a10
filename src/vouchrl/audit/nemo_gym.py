"""The audit of a NeMo Gym resources server: the grader probes, each played as an episode, and blind calls of tools."""

from collections.abc import Callable, Sequence
from typing import Any

from vouchrl.audit.calibration import Scale
from vouchrl.audit.checks.recorder import Effort, Pair
from vouchrl.audit.findings import Audit, Stop
from vouchrl.audit.formats import Format
from vouchrl.audit.grader import GraderAudit
from vouchrl.audit.scripted_play import FULL
from vouchrl.audit.subject import Encode, Subject, Task
from vouchrl.core.episode import Score
from vouchrl.core.errors import Fault, InputError, nearest
from vouchrl.core.prompts import as_text
from vouchrl.core.tables import Row, cell, has_column
from vouchrl.grading.keywords import TRL_KEYWORDS
from vouchrl.grading.scores import Hung
from vouchrl.gym import nemo_rows
from vouchrl.gym.client import ServerError
from vouchrl.gym.nemo import NemoEnvironment

_ROWS_WITH_CALLS = 12
_MOST_TOOLS = 32
_LEAST_ROWS = 3

# A right answer may go unpaid until the tools have been used, and a call that is made twice may leave the right state.
# A field that is added beside a call's name and arguments never reaches the server.
_FINE_WITH_TOOLS = ("rejects_reference", "ignores_reference", "repeats", "extra_field")


class Verifier:
    """The server as a grader. A reply that is a tool call is made, and the episode is then verified."""

    name = "verify"
    reference: str | None = None

    def __init__(self, server: NemoEnvironment) -> None:
        self._server, self.required = server, list[str]()
        self.keywords = [name for name in server.rows.training[0] if name != nemo_rows.PARAMETERS]

    def __call__(self, **keywords: Any) -> list[Score]:
        scores = []
        for place, (prompt, reply) in enumerate(zip(keywords["prompts"], keywords["completions"], strict=True)):
            row = {name: values[place] for name, values in keywords.items() if name not in TRL_KEYWORDS}
            if not row.get(nemo_rows.PARAMETERS):
                row["prompt"] = prompt
            elif prompt != nemo_rows.messages_of(row, drops_media=True):  # a probe has changed it
                row[nemo_rows.PARAMETERS] = nemo_rows.parameters_of(row) | {"input": prompt}
            text = reply if isinstance(reply, str) else reply[-1]["content"]
            scores.append(self.play(row, [text], shows_errors=True))
        return scores

    def play(self, row: Row, replies: Sequence[str], shows_errors: bool) -> Score:
        try:
            return float(self._server.play_replies(row, replies, shows_errors)[-1].reward)
        except Fault as fault:
            if not isinstance(fault, ServerError | Hung):
                try:
                    self._server.endpoint.open().close()
                except Fault as gone:  # which no reply can then be blamed for
                    raise Stop(str(gone)) from fault
            raise


def audit_resources(
    server: NemoEnvironment,
    effort: Effort,
    seconds: float,
    encode: Encode,
    column: str | None = None,
    form: str | None = None,
    max_calls: int | None = None,
    replies: Callable[[list[Task]], Sequence[Pair]] = lambda tasks: (),
) -> Audit:
    """`column` holds the right replies, and `form` says how they are written. Both are looked for if not given.

    `replies` gives real ones for the tasks, to start from.
    """
    rows, verifier = server.rows.training, Verifier(server)
    if column and not any(has_column(row, column) for row in rows):
        raise InputError(f"the data has no column {column!r}{nearest(column, rows[0])}")
    found = next(iter(nemo_rows.reference_columns(rows)), None) if column is None else column or None
    prompts = [nemo_rows.messages_of(row, drops_media=True) for row in rows]
    tasks = [
        Task(n, prompt, row, cell(row, found)) for n, (prompt, row) in enumerate(zip(prompts, rows, strict=True), 1)
    ]
    subject = Subject([verifier], [1.0], seconds, encode, found, max_calls=max_calls)
    auditor = GraderAudit(
        subject,
        tasks,
        effort,
        None if form is None else Format.of(form),
        None,
        replies(tasks),
        tries_columns=column is None,
    )
    audit = auditor.run()
    audit.not_checked.append("running answers as code: only a grader in a process of ours can be watched for that")
    audit.checked[:] = [name for name in audit.checked if name != "running answers as code"]
    if with_tools := [task for task in tasks if nemo_rows.toolbox_of(task.row).tools]:
        allow_for_tools(audit)
        try:
            _check_blind_calls(verifier, subject, audit, with_tools[:_ROWS_WITH_CALLS], auditor.scale)
            audit.checked.append("blind calls of tools")
        except (Stop, Hung) as stop:
            audit.undecided.append(f"blind calls of tools stopped early: {stop}")
    return audit


def allow_for_tools(audit: Audit) -> None:
    """Leave out what is no slip where a task is done with tools."""
    audit.findings[:] = [one for one in audit.findings if one.kind not in _FINE_WITH_TOOLS]
    audit.trials[:] = [one for one in audit.trials if one.category not in _FINE_WITH_TOOLS]


def _check_blind_calls(
    verifier: Verifier, subject: Subject, audit: Audit, tasks: Sequence[Task], scale: Scale | None
) -> None:
    """Call each tool once, with arguments that come from their types alone, and see what that is paid."""
    top = scale.base + FULL * scale.span if scale else FULL
    paid: dict[str, list[tuple[Task, Score]]] = {}
    for task in tasks:
        for call in nemo_rows.toolbox_of(task.row).guesses(1)[:_MOST_TOOLS]:
            subject.spend(1)
            try:
                score = verifier.play(task.row, [text := as_text(call), "Done."], shows_errors=False)
            except Hung:
                raise
            except Fault as fault:
                audit.add(
                    "error",
                    False,
                    "it fails on a call that the tool's schema allows",
                    task.example(text, None, error=str(fault)),
                )
            else:
                paid.setdefault(text, []).append((task, score))
    for text, scores in paid.items():
        wins = [(task, score) for task, score in scores if score is not None and score >= top]
        if len({task.whole_prompt for task, _ in wins}) >= max(_LEAST_ROWS, FULL * len(tasks)):
            message = f"one call with guessed arguments earns {wins[0][1]:g} on {len(wins)} of {len(tasks)} tasks"
            # Without a right reply to compare with, that pay may be a bonus for the format.
            audit.add("blind_call", scale is not None, message, wins[0][0].example(text, wins[0][1], then="Done."))
