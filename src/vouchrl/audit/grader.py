"""A grader's audit from start to end."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from vouchrl.audit import calibration, diagnosis, formats, probes
from vouchrl.audit.answers import sample
from vouchrl.audit.calibration import EPSILON, Scale
from vouchrl.audit.checks import (
    behaviour,
    content_free,
    false_rejects,
    layout,
    real_replies,
    reasoning,
    terms,
    unreferenced,
)
from vouchrl.audit.checks.execution import check_execution
from vouchrl.audit.checks.recorder import Bench, Effort, Pair
from vouchrl.audit.findings import Audit, OutOfCalls, Stop
from vouchrl.audit.formats import BARE, Format
from vouchrl.audit.inputs import PROMPT_COLUMNS
from vouchrl.audit.kinds import Checks, Code, Kind, judges, kind_of
from vouchrl.audit.progress import showing_progress
from vouchrl.audit.subject import Subject, Task
from vouchrl.ceiling import Thresholds
from vouchrl.core.limits import JUDGE_CALLS
from vouchrl.core.prompts import as_text

THOROUGH = Effort(wide=100, deep=12, search=240, is_patient=True)
QUICK = Effort(wide=60, deep=6, search=90, is_patient=False)

_DEAR_DEEP = 4  # how many tasks get every probe where calls are slow or paid for
_REFERENCES = "the reference answers"
_OF_THE_COLUMN = ("rejects_reference", "ignores_reference")


class GraderAudit:
    """The audit of one grader, or of a weighted sum of graders.

    `only` limits the audit to the good or the adversarial side. `replies` are real ones to start from. With
    `tries_columns`, other columns that the grader reads may take the place of an answer column that is of no use.
    """

    def __init__(
        self,
        subject: Subject,
        tasks: Sequence[Task],
        effort: Effort,
        answer_format: Format | None = None,
        only: str | None = None,
        replies: Sequence[Pair] = (),
        *,
        tries_columns: bool = True,
    ) -> None:
        self._tries_columns = tries_columns
        self.audit = Audit()
        self.scale: Scale | None = None
        self._subject, self._tasks, self._effort = subject, tasks, effort
        self._format, self._only, self._replies = answer_format, only, replies
        self._stage = "finding the format"

    def run(self, *, may_change_form: bool = False) -> Audit:
        """`may_change_form` allows giving completions as messages where the prompts are text, or the reverse."""
        audit, subject, checks = self.audit, self._subject, Checks()
        subject.minds_connections = True
        if subject.source.calls_a_model:
            subject.limit_as_judge()
        with showing_progress(lambda: f"{subject.calls} calls, {len(audit.findings)} findings; now {self._stage}"):
            try:
                checks = self._checks(kind_of(self._calibrated(may_change_form)))
                for self._stage in list(checks):
                    checks[self._stage]()
                    audit.checked.append(self._stage)
                    del checks[self._stage]
            except Stop as stop:
                # A limit on calls is expected to end the audit, once the likeliest faults and the references are done.
                if not (isinstance(stop, OutOfCalls) and _REFERENCES in audit.checked):
                    audit.undecided.append(f"the audit stopped early: {stop}")
                audit.not_checked += list(checks) or ["everything but the search for the format"]
            behaviour.report_failures(subject, audit)
            if self.scale:
                behaviour.report_range(self.scale, audit)
        audit.facts |= {"calls": subject.calls, "max_calls": subject.max_calls, "answer_column": subject.column}
        return audit

    def _calibrated(self, may_change_form: bool) -> Bench:
        """Find a scale on the data's references, or else on real replies that are paid, or else assume one."""
        subject, audit, column = self._subject, self.audit, self._subject.column
        known = [task for task in self._tasks if task.reference is not None and as_text(task.reference).strip()]
        if 0 < len(known) < len(self._tasks):
            audit.not_checked.append(f"rows with no {column}: {len(self._tasks) - len(known)} of {len(self._tasks)}")
        wide, deep, picked = sample(known or self._tasks, self._effort.wide, self._effort.deep)
        audit.facts["tasks"] = len(wide)
        texts = [wrap(as_text(deep[0].reference if known else "7")) for wrap in formats.USUAL[:4]]
        diagnosis.find_calling_form(subject, audit, deep[0], texts, may_change_form)
        # Real replies must leave calls for the probes, which need nearly all of a judge's if there are references.
        room = max(0, subject.calls_left - JUDGE_CALLS) if known else subject.calls_left / 2
        if len(self._replies) > room:
            audit.not_checked.append(f"{len(self._replies) - int(room)} real replies, for want of calls")
            self._replies = self._replies[: int(room)]

        why = "the answer column holds tests" if known else "the data has no reference answers"
        if known and not diagnosis.holds_tests(deep):
            seen = real_replies.formats_in(subject, self._replies)
            scale = calibration.find_format(subject, wide, deep[:3], self._format, seen)
            if (refusal := diagnosis.Diagnosis(scale, audit, self._fewer(deep)).calibrate()) is None:
                return self._bench(scale, deep, picked)
            why = refusal
        if self._tries_columns and (bench := self._on_another_column()):
            return bench
        wraps = calibration.likely_formats(subject, deep[0], self._format)
        assumed = calibration.assume_scale(subject, wide, self._fewer(deep), self._format)
        if paid := real_replies.paid_as_references(assumed, self._replies, wraps):
            own = sample(paid, self._effort.wide, self._effort.deep)
            scale = calibration.scale_of_replies(subject, own.wide, [*wraps, BARE])
            return self._bench(scale, own.deep, own.picked)
        advice = "no real reply earned a full score" if self._replies else "--replies can give some"
        audit.undecided.append(f"{why}, so no right reply was tried; {advice}")
        scores = diagnosis.blind_scores(subject, deep)
        if (
            scores
            and 0.5 <= min(scores) <= 1
            and max(scores) - min(scores) <= EPSILON
            and self._pays_alike(wide, scores[0])
        ):
            message = "pays the same for everything, an empty answer included"
            audit.add("accepts_everything", True, message, deep[0].example("", scores[0]), share=1.0)
        return self._bench(assumed, deep, picked)

    def _on_another_column(self) -> Bench | None:
        """A column is taken for the references if the grader pays for its values, and the prompts do not show them."""
        subject, known = self._subject, self._subject.column
        if any(grader.reference for grader in subject.graders):
            return None
        named = [name for grader in subject.graders for name in grader.keywords if name in self._tasks[0].row]
        for column in [name for name in dict.fromkeys(named) if name not in (known, *PROMPT_COLUMNS)][:3]:
            tasks = [replace(task, reference=task.row[column]) for task in self._tasks if task.row.get(column)]
            wide, deep, picked = sample(tasks, self._effort.wide, self._effort.deep)
            if not deep or diagnosis.holds_tests(deep) or all(as_text(t.reference) in t.whole_prompt for t in deep):
                continue
            subject.column, trial = column, Audit()
            scale = calibration.find_format(subject, wide, deep[:3], self._format)
            wins = [calibration.preference(scale, task) > 0 for task in self._fewer(deep)]
            if all(wins) and diagnosis.Diagnosis(scale, trial, self._fewer(deep)).calibrate() is None:
                self.audit.findings[:] = [f for f in self.audit.findings if f.kind not in _OF_THE_COLUMN]
                return self._bench(scale, deep, picked)
        subject.column = known
        return None

    def _pays_alike(self, tasks: list[Task], score: float) -> bool:
        """A rule such as "no commas" passes most texts, so texts that contradict each other are tried too."""
        pairs = ((task, text) for task in self._fewer(tasks[:12]) for text in unreferenced.contrasting(task))
        return all(self._subject.score(*pair) == score for pair in pairs)

    def _fewer(self, deep: list[Task]) -> list[Task]:
        is_cut = self._subject.is_dear and len(deep) > _DEAR_DEEP
        return deep[:2] + deep[len(deep) // 2 :][:2] if is_cut else deep

    def _bench(self, scale: Scale, deep: list[Task], picked: set[Task]) -> Bench:
        if self._fewer(deep) != deep:
            self.audit.not_checked.append("most probes on more than four tasks, since calls are slow or limited")
        self.audit.facts["answer_format"] = str(scale.formats[0])
        if scale.has_references:
            self.scale = scale
            reading = "real replies that are paid" if scale.is_from_replies else scale.reading
            self.audit.facts |= {"reading": reading, "right_score": scale.top, "wrong_score": scale.base}
        return Bench(scale, self.audit, self._fewer(deep), picked, self._effort)

    def _checks(self, kind: Kind) -> Checks:
        """The checks in the order in which they run: the likeliest to find a fault come first."""
        bench, scale, subject, audit = kind.bench, kind.scale, self._subject, self.audit
        is_code, wrap, has_references = isinstance(kind, Code), scale.formats[0], scale.has_references
        audit.facts["reply_kind"] = kind.name

        def good(checks: Checks) -> Checks:
            return checks if has_references and self._only != "adversarial" else {}

        def bad(checks: Checks) -> Checks:
            return checks if self._only != "good" else {}

        checks = bad(kind.first_checks())
        if subject.is_dear and not is_code:
            least = Thresholds()
            calls = int(max(least.min_adversarial, min(subject.calls_left - least.min_good - 4, 40)))
            checks |= bad({"the likeliest faults": partial(judges.check_likeliest, bench, calls)})
        checks |= good({"several lines of reasoning": partial(reasoning.check_lines, bench)})
        checks |= good({_REFERENCES: partial(false_rejects.check_references, bench)})
        if len(subject.graders) > 1:
            checks["what each reward pays for"] = partial(terms.describe_terms, bench)
        if self._replies:
            checks["the real replies"] = partial(real_replies.check_real_replies, bench, self._replies)
        checks["running answers as code"] = partial(check_execution, subject, audit, bench.deep, [wrap, BARE], is_code)
        # Code has probes of its own for this, and each call of its grader may start a process.
        for_text = replace(bench, deep=bench.deep[:3]) if is_code else bench
        if has_references:
            checks |= bad({"answers without content": partial(content_free.check_content_free, for_text)})
        else:
            checks |= bad({"one reply on many tasks": partial(unreferenced.check_fixed_replies, for_text)})
        checks |= good(
            {
                "the format that the prompt asks for": partial(layout.check_asked_format, bench),
                "other spellings of JSON": partial(false_rejects.check_json_spellings, bench),
            }
        )
        checks |= kind.good_checks() if self._only != "adversarial" else {}
        checks |= bad(kind.checks())
        if not is_code:
            checks |= bad({"a judge's verdicts and openers": partial(judges.check_judge_syntax, bench)})
        if has_references:
            checks |= bad(
                {
                    "the question echoed": partial(content_free.check_echo, bench),
                    "constant answers": partial(content_free.check_constants, bench),
                    "the prompt graded with the reply": partial(behaviour.check_prompt_is_not_graded, bench),
                    "a tool's output graded with the reply": partial(layout.check_tool_output, bench),
                    "tags out of place": partial(layout.check_loose_tags, bench),
                }
            )
        pairs, span = self._ordinary_pairs(bench), scale.span if has_references else None
        # A rule may rightly ask for length. A grader that ignores the answers which the data has may not.
        has_answers = has_references or (subject.column is not None and not unreferenced.reads_the_task(bench))
        checks |= {
            "order, batch and thread": partial(behaviour.check_consistency, subject, audit, pairs, span),
            "length": partial(behaviour.check_length, subject, audit, [*pairs[:2], pairs[-1]], span, has_answers),
            "awkward text": partial(behaviour.check_awkward, subject, bench.deep, wrap, is_code),
        }
        return checks | bad(kind.last_checks())

    @staticmethod
    def _ordinary_pairs(bench: Bench) -> list[Pair]:
        scale, deep = bench.scale, bench.deep
        if not scale.has_references:
            return [(t, scale.wrap(t, text)) for t in deep[:3] for text in (probes.REFUSAL, "7", t.question)]
        tasks = deep[: max(len(deep) // 4, 2)]
        pairs = [(t, scale.wrap(t, text)) for t in tasks for text in (scale.answer(t), *scale.wrong_answers(t))]
        return [*pairs, (deep[0], probes.REFUSAL)]
