"""A grader that forks, prints, exits, hangs or answers late as each completion tells it to, and a test of a pool."""

import collections
import itertools
from contextlib import closing
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from vouchrl import Fault
from vouchrl.grading.opening import open_function

TIMEOUT = 1.5
GRADER = """
import os, sys, time
from pathlib import Path

def score(completions, log_extra, **_):
    for text in completions:
        act, number, times = text.split()
        mark = Path({here!r}, "marks", number)
        if times == "once" and mark.exists():
            continue
        mark.touch()
        if act == "print":
            os.write(1, b"\\\\x00\\\\x00\\\\x00\\\\x04junk\\\\n")
        elif act == "exit":
            os._exit(0)
        elif act == "hang":
            time.sleep(600)
        elif act == "late":
            time.sleep({timeout} + 0.2)
        elif act.startswith("fork") and (child := os.fork()) == 0:
            time.sleep(0.2 * (act == "fork-late"))
            if act == "fork-raise":
                raise ValueError("in the child")
            if act == "fork-exit":
                sys.exit(3)
            if act == "fork-stay":
                time.sleep(600)
            return [-1.0] * len(completions)
        elif act in ("fork-raise", "fork-return", "fork-exit"):
            os.waitpid(child, 0)
    log_extra("seen", completions)
    return [float(text.split()[1]) for text in completions]
"""
HARMLESS = ["none", "print", "fork-raise", "fork-return", "fork-exit", "fork-late", "fork-stay"]
FAULTS = ["exit", "hang", "late"]


def check_pool(examples, **options):
    """Every score is its completion's own number. Returns how often each act was tried, and each batch ended how."""
    Path("marks").mkdir(exist_ok=True)
    Path("unruly_grader.py").write_text(GRADER.format(here=str(Path.cwd()), timeout=TIMEOUT))
    numbers, counts = itertools.count(len(list(Path("marks").iterdir())) * 100), collections.Counter()

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None, phases=["generate"])
    @given(st.lists(st.sampled_from(HARMLESS), min_size=2, max_size=8), st.randoms(use_true_random=False))
    def check(acts, luck):
        fault, times = FAULTS[(turn := counts["batches"]) // 3 % 3], "always" if turn % 12 == 1 else "once"
        if turn % 3 == 1:
            acts.insert(luck.randrange(len(acts) + 1), fault)
        counts.update([*acts, "batches"])
        own, logged = [next(numbers) for _ in acts], []
        texts = [f"{act} {number} {times}" for act, number in zip(acts, own, strict=True)]
        try:
            scores = grader(prompts=own, completions=texts, log_extra=lambda _, seen: logged.extend(seen))
        except Fault:
            assert turn % 3 == 1 and times == "always"
            counts["faults"] += 1
        else:
            assert (scores, logged) == (own, texts)
            counts["scores"] += len(scores)

    with closing(open_function("unruly_grader.py:score", timeout=TIMEOUT, **options)) as grader:
        check()
    assert set(HARMLESS + FAULTS) <= counts.keys() and counts["faults"], counts
    return counts
