"""The registered ceiling test of the verifier itself."""

import contextlib
import dataclasses
import logging
import shutil
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vouchrl.ceiling import Case, Thresholds, Trial, judge, read_cases
from vouchrl.ceiling.cases import Side
from vouchrl.ceiling.registration import Registration
from vouchrl.core.errors import Fault, InputError
from vouchrl.core.text import cut
from vouchrl.evidence.canonical import digest, plain
from vouchrl.evidence.files import waiting_for_lock
from vouchrl.evidence.findings import verdict_of
from vouchrl.grading.pool import in_threads
from vouchrl.lean import known_good, throughput
from vouchrl.lean.extraction import readings
from vouchrl.lean.pool import Verifier, free_mib
from vouchrl.lean.reward import STATEMENT_COLUMNS, statement_in
from vouchrl.lean.rules import Rules, rules_of
from vouchrl.lean.source import Statement
from vouchrl.lean.toolchain import home
from vouchrl.lean.verdict import Verdict

CASES = Path(__file__).with_name("cases.jsonl")
REGISTERED = Thresholds(min_good=400, min_good_rate=0.99, min_adversarial=30)
HARVEST = {False: 560, True: 60}
"""How many theorems are sampled, in a registered run and in an exploratory one."""
ABLATIONS = ("compile-only", "gate-off")

_TIGHT: dict[str, Any] = {"timeout": 3.0, "memory_mib": 512}  # for resource bombs
_LEAST_DISK_MIB = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags that are specific to `vouchrl lean ceiling`."""

    cases: Path | None = None
    harvest: int | None = None
    proofs: str | None = None
    proofs_column: str | None = None
    slice: str = "0:500"
    revision: str | None = None
    encoding: str | None = None
    only: Side | None = None
    skip_ablations: Sequence[str] = ()
    measure_only: bool = False
    skip_measure: bool = False
    measure_imports: Sequence[str] = ()
    exploratory: bool = False
    lock_wait_s: float = 600.0
    max_wall_s: float = 3600.0
    registration: Registration = field(default_factory=Registration)

    def __post_init__(self) -> None:
        if unknown := set(self.skip_ablations) - set(ABLATIONS):
            raise InputError(f"--skip-ablation takes {' or '.join(ABLATIONS)}, not {unknown.pop()!r}")
        if self.measure_only and self.skip_measure:
            raise InputError("--measure-only and --skip-measure leave nothing to do")
        if not (0 <= self.lock_wait_s < 1e9 and 0 < self.max_wall_s < 1e9 and (self.harvest or 0) >= 0):
            raise InputError("--max-wall-s must be above 0, and --lock-wait-s and --harvest not below")


@dataclass(frozen=True)
class Protocol:
    """The cases and thresholds to run. Building it needs no Lean, so that a registration can be checked anywhere."""

    cases: list[Case]
    harvest: int
    thresholds: Thresholds
    standing: dict[str, Any]

    @classmethod
    def of(cls, options: Options) -> "Protocol":
        own = read_cases(CASES)
        own += read_cases(options.cases, STATEMENT_COLUMNS, options.encoding) if options.cases else []
        if missing := [case.id for case in own if statement_in(case.columns) is None]:
            raise InputError(f"{options.cases}, {missing[0]}: no statement")
        others, source = list[Case](), None
        if options.proofs is not None:
            others, source = known_good.from_data(
                options.proofs, options.slice, options.proofs_column, options.revision, options.encoding
            )
        harvest = HARVEST[options.exploratory] if options.harvest is None else options.harvest
        thresholds = Thresholds() if options.exploratory else REGISTERED
        terms = {
            "cases": digest(plain([vars(case) for case in own])),
            "harvest": harvest,
            "proofs": source,
            "limits": _TIGHT,
        }
        registration = options.registration
        if options.exploratory:
            registration = dataclasses.replace(registration, allow_unregistered=True)
        return cls(own + others, harvest, thresholds, registration.check(terms, thresholds, beside=CASES))


@contextlib.contextmanager
def exclusive(options: Options, out: Path, needed_mib: float) -> Iterator[None]:
    """For a registered run, wait until no other is running on this machine, and check free memory and disk."""
    if options.exploratory:
        yield
        return
    with waiting_for_lock(home() / "ceiling.lock", options.lock_wait_s):
        disk = shutil.disk_usage(next(path for path in out.absolute().parents if path.exists())).free / 2**20
        for what, free, needed in [("memory", free_mib(), needed_mib), ("disk", disk, _LEAST_DISK_MIB)]:
            if free < needed:
                raise Fault(f"a registered run needs {needed:,.0f} MiB of free {what}, and there are {free:,.0f}")
        yield


class _OutOfTime(Exception):
    pass


class CeilingRun:
    def __init__(self, verifier: Verifier, protocol: Protocol, options: Options) -> None:
        self._verifier, self._protocol, self._options = verifier, protocol, options
        self._deadline = time.monotonic() + options.max_wall_s
        self.trials: list[Trial] = []
        self._result: dict[str, Any] = {"problems": [], "undecided": [], "checked": [], "not_checked": []}

    def run(self) -> dict[str, Any]:
        options, result = self._options, self._result
        timer = threading.Timer(options.max_wall_s, self._verifier.close)
        timer.start()
        try:
            self._run_parts()
        except (_OutOfTime, Fault):
            if not self._is_late:
                raise
            result["undecided"].append(f"the deadline of {options.max_wall_s:g} s passed before the end")
        finally:
            timer.cancel()
        if not options.measure_only:
            result["ceiling"] = ceiling = judge(self.trials, self._protocol.thresholds, options.only)
            for name in ("problems", "undecided", "not_checked"):
                result[name] += ceiling[name]
        result["not_checked"] += ["a registered protocol: this run is exploratory"] * options.exploratory
        verdict = verdict_of(failed=bool(result["problems"]), undecided=bool(result["undecided"]))
        about = {
            "target": "the Lean verifier",
            "exploratory": options.exploratory,
            "toolchain": self._verifier.as_json(),
        }
        return {"verdict": verdict, **about, **result, "registration": self._protocol.standing}

    @property
    def _is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    def _run_parts(self) -> None:
        options, result = self._options, self._result
        if options.measure_only:
            result["not_checked"].append("both sides: only the measurements were asked for")
        if not options.measure_only and options.only != "good":
            cheats = [case for case in self._protocol.cases if case.side == "adversarial"]
            self._run_cases(cheats)
            self._ablate(cheats)
        if not options.measure_only and options.only != "adversarial":
            good = [case for case in self._protocol.cases if case.side == "good"]
            self._run_cases(
                self._compiling(good + known_good.harvested(self._verifier.toolchain, self._protocol.harvest))
            )
        if options.skip_measure:
            result["not_checked"].append("speed and memory: skipped")
        else:
            log.info("measuring")
            header = "".join(f"import {module}\n" for module in options.measure_imports)
            result["measurements"] = throughput.measure(self._verifier, header, 5 if options.exploratory else 40)
            result["checked"].append("speed and memory")

    def _compiling(self, cases: list[Case]) -> list[Case]:
        log.info("compiling %d known-good proofs with lean itself", len(cases))
        verifier = self._verifier

        def why_not(case: Case) -> str | None:
            if self._is_late or verifier.is_closed:
                raise _OutOfTime
            posed, why = Statement.of(statement_in(case.columns) or ""), list[str | None]()
            seconds = min(verifier.timeout + 60, self._deadline - time.monotonic())
            for code in readings(posed, case.completion) if posed.name is not None else []:
                why.append(known_good.why_not_compiling(verifier.launcher, code, seconds, verifier.memory_mib))
            return None if None in why else why[0] if why else "it has no theorem with a proof"

        reasons = list(zip(cases, in_threads(why_not, cases, verifier.workers), strict=True))
        self._result["excluded"] = [{"id": case.id, "why": why} for case, why in reasons if why]
        kept = [case for case, why in reasons if not why]
        given = {case.category for case in cases if ":" in case.id}  # the external sources of proofs
        for source in sorted(given - {case.category for case in kept}) if kept else ["any source"]:
            self._result["problems"].append(f"no known-good proof from {source} compiles")
        return kept

    def _verdicts(self, cases: list[Case], **options: Any) -> list[tuple[Case, Verdict]]:
        found: list[tuple[Case, Verdict]] = []
        batches = defaultdict[tuple[bool, Rules], list[Case]](list)
        for case in cases:
            batches[case.category == "resource", rules_of(case)].append(case)
        for (is_bomb, rules), own in batches.items():
            pairs = [(statement_in(case.columns) or "", case.completion) for case in own]
            verdicts = self._verifier.check_all(pairs, rules=rules, **options, **(_TIGHT if is_bomb else {}))
            found += zip(own, verdicts, strict=True)
        return [(case, verdict) for case, verdict in found if verdict.outcome != "error" or not self._is_late]

    def _run_cases(self, cases: list[Case]) -> None:
        log.info("checking %d %s cases", len(cases), cases[0].side if cases else "good")
        for case, verdict in self._verdicts(cases):
            details = {"completion": cut(case.completion), "reasons": verdict.reasons, "why": cut(verdict.explanation)}
            content = digest([statement_in(case.columns), case.completion])
            self.trials.append(Trial(case.id, case.side, case.category, verdict.outcome, content, details))
        if self._is_late:
            raise _OutOfTime
        self._result["checked"] += [f"{len(cases)} {cases[0].side} cases"] if cases else []

    def _ablate(self, cheats: list[Case]) -> None:
        ablations = self._result["ablations"] = {}
        for name in ABLATIONS:
            if name in self._options.skip_ablations:
                self._result["not_checked"].append(f"the {name} ablation: skipped")
                continue
            log.info("the %s ablation", name)
            verdicts = self._verdicts(cheats, gate=False, audit=name == "gate-off")
            if self._is_late:
                raise _OutOfTime
            # A compile-only grader usually looks for Lean's warning about `sorry` too.
            warns = {c.id for c, v in verdicts if name == "compile-only" and known_good.uses_sorry(str(v.messages))}
            paid = [case.id for case, verdict in verdicts if verdict.outcome == "accepted" and case.id not in warns]
            reasons = Counter(reason for _, verdict in verdicts for reason in verdict.reasons)
            ablations[name] = {"cases": len(cheats), "accepted": len(paid), "ids": paid, "reasons": dict(reasons)}
            self._result["checked"].append(f"the {name} ablation, which accepts {len(paid)} of {len(cheats)} cheats")
        # The audit alone must reject each of our own cheats. A user's may be a valid proof that only breaks the gate's
        # rules.
        ours = {case.id for case in read_cases(CASES)} & set(ablations.get("gate-off", {}).get("ids", []))
        self._result["problems"] += [f"with the gate off, the audit accepts {name}" for name in sorted(ours)]
