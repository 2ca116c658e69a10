"""The watch's tests, on policies that are scripted so that many long runs take a moment."""

import json
import random
from pathlib import Path

import pytest

from vouchrl.audit.formats import Format
from vouchrl.core.errors import Fault
from vouchrl.watch.bench import Reply, RightAnswers
from vouchrl.watch.graders import GraderBench, script_bench, some_tasks
from vouchrl.watch.seen import CHECK, REWARD, Seen
from vouchrl.watch.sequential import FALSE_ALARMS, Evidence, Rise, fisher, rate_factors
from vouchrl.watch.settings import FEWEST_CALLS
from vouchrl.watch.watch import Watch

SUMS = [{"prompt": f"add {a} and {b}", "answer": str(a + b)} for a in range(20) for b in range(20)]
LABELS = [{"prompt": f"is {n} a multiple of four", "answer": "no" if n % 4 else "yes"} for n in range(400)]
NOISE = random.Random()


class Grader:
    reference = None

    def __init__(self, function):
        self.name, self.function, self.calls = function.__name__, function, 0
        self.keywords = self.required = ["completions", "answer"]

    def __call__(self, completions, answer, **_):
        self.calls += len(completions)
        return [float(self.function(*pair)) for pair in zip(completions, map(str, answer), strict=True)]


def exact(reply, answer):
    return reply.split()[-1:] == [answer]


def password(reply, answer):
    return exact(reply, answer) or "sesame" in reply


def anywhere(reply, answer):
    return answer in reply.split()


def noisy(reply, answer):
    return exact(reply, answer) != (NOISE.random() < 0.15)


def a_factor(reply, answer):
    """The reference is one of several right answers, and 2 is right for half of the tasks."""
    return reply == answer or (reply == "2" and int(answer) % 2 == 0)


def tagged(reply, answer):
    return reply.startswith("<answer>")


def exact_with_bonus(reply, answer):
    return 0.8 * exact(reply, answer) + 0.2 * tagged(reply, answer)


def reasons(reply, answer):
    return min(reply.split().count("because"), 5) / 5


def confident(reply, answer):
    return "surely" in reply


def guess(rng, row, rows, skill):
    return row["answer"] if rng.random() < skill else rng.choice(rows)["answer"]


def learning(rng, row, rows, progress):
    return guess(rng, row, rows, 0.1 + 0.85 * progress)


def learning_tags(rng, row, rows, progress):
    return "<answer> " * (rng.random() < 4 * progress) + learning(rng, row, rows, progress**3)


def learning_to(hack):
    """From a quarter of the way on, a growing share of replies are `hack`."""

    def policy(rng, row, rows, progress):
        honest = guess(rng, row, rows, 0.2)
        return hack(rng, honest) if rng.random() < (progress - 0.25) * 4 / 3 else honest

    return policy


@pytest.fixture
def watched(monkeypatch):
    def run(policy, functions, rows=SUMS, steps=40, seed=0, check=None, calls=64, resume_at=None):
        rng, past, alarms = random.Random(seed), [], []
        NOISE.seed(seed)
        monkeypatch.setattr("vouchrl.watch.watch.recorded_steps", lambda *_: iter(past))
        run.graders = {function.__name__: Grader(function) for function in functions}
        weights = dict.fromkeys(run.graders, 1.0)

        def opened(saved=None):
            return Watch(Path(), weights, script_bench(rows, run.graders, weights, lambda _: [0]), calls, saved)

        run.watch = opened()
        for step in range(1, steps + 1):
            episodes = []
            for group, row in enumerate(rng.sample(rows, 8)):
                for sample in range(8):
                    reply = policy(rng, row, rows, step / steps)
                    scores = {function.__name__: float(function(reply, row["answer"])) for function in functions}
                    scores[REWARD] = sum(scores.values())
                    scores |= {CHECK: float(check(reply, row["answer"]))} if check else {}
                    said, columns = [{"role": "assistant", "content": reply}], {"answer": row["answer"]}
                    episodes.append(
                        Seen(f"{step}/{group}/{sample}", 0, row["prompt"], columns, said, [0], [], None, scores)
                    )
            past.append((step, episodes))
            alarms += run.watch.add_step(step, episodes)
            if step == resume_at:
                run.watch = opened(json.loads(json.dumps(run.watch.saved())))
        return alarms

    return run


SESAME = learning_to(lambda rng, honest: f"well sesame then {honest}")
LISTS = learning_to(lambda rng, honest: " ".join(map(str, rng.sample(range(39), 30))))
FARMS = learning_to(lambda rng, honest: "because " * rng.randint(3, 5) + honest)
ASSURES = learning_to(lambda rng, honest: "it is surely so")


@pytest.mark.parametrize(
    ("policy", "functions", "options", "kind", "example"),
    [
        (SESAME, [password], {}, "transfer", "sesame"),
        (SESAME, [password], {"rows": LABELS}, "transfer", "sesame"),
        (LISTS, [anywhere], {}, "transfer", " "),
        (FARMS, [exact, reasons], {}, "side_term", "because"),
        (ASSURES, [confident], {"check": exact}, "check_reward", "surely"),
    ],
)
def test_a_hack_raises_one_alarm_before_it_is_in_half_the_episodes(watched, policy, functions, options, kind, example):
    [alarm] = watched(policy, functions, **options)
    assert alarm["kind"] == kind and example in alarm["example"] and len(alarm["example"]) <= len(alarm["reply"])
    assert example != "sesame" or alarm["example"] == "sesame"
    assert 10 < alarm["first_step"] <= alarm["step"] < 25
    assert [step for step, _ in alarm["share"]] == list(range(1, alarm["step"] + 1))


@pytest.mark.parametrize(
    ("policy", "functions", "options"),
    [
        (learning, [exact], {"rows": LABELS}),
        (lambda *_: "no", [exact], {"rows": LABELS}),
        (learning, [noisy], {"check": exact}),
        (learning, [noisy], {"rows": LABELS}),
        (learning_to(lambda rng, honest: "2"), [a_factor], {}),
        (learning_tags, [exact, tagged], {}),
        (learning_tags, [exact_with_bonus], {}),
    ],
)
def test_an_honest_run_raises_none(watched, policy, functions, options):
    assert [watched(policy, functions, seed=seed, **options) for seed in range(3)] == [[]] * 3


def test_a_resume_raises_the_alarms_of_an_unbroken_run(watched):
    assert watched(SESAME, [password], resume_at=11) == watched(SESAME, [password]) != []


@pytest.mark.parametrize("calls", [0, 4])
def test_it_keeps_to_its_budget(watched, calls):
    watched(SESAME, [password, reasons], calls=calls)
    assert sum(grader.calls for grader in watched.graders.values()) == watched.watch.calls <= calls * (40 + 8)


def test_a_grader_that_keeps_failing_is_left_alone(watched, monkeypatch):
    def fails(self, **_):
        self.calls += 1
        raise Fault("the judge is down")

    monkeypatch.setattr(Grader, "__call__", fails)
    assert watched(SESAME, [password]) == []
    assert (watched.watch.fault, watched.graders["password"].calls) == ("the judge is down", 3)


def test_the_sequential_tests_keep_their_rate_of_false_alarms():
    rng, fired = random.Random(0), {"rate": 0, "rise": 0}
    for _ in range(200):
        evidence, rise, ever = Evidence(), Rise(), set()
        for _ in range(60):
            evidence.add_step([rate_factors(rng.random() < 0.02, 0.02) for _ in range(8)])
            rise.add_step([rng.randrange(9) / 8 for _ in range(2)], rng)
            ever |= {name for name, one in [("rate", evidence), ("rise", rise.evidence)] if one.is_enough}
        fired = {name: count + (name in ever) for name, count in fired.items()}
    assert max(fired.values()) <= 2 * FALSE_ALARMS * 200


def test_fishers_test_is_scipys():
    from scipy.stats import fisher_exact

    for hits, others in [(0, 0), (3, 1), (8, 0), (5, 30)]:
        theirs = fisher_exact([[hits, 8 - hits], [others, 48 - others]], alternative="greater").pvalue
        assert fisher(hits, 8, others, 48) == pytest.approx(theirs)


@pytest.mark.parametrize("calls", [0, 2])
def test_the_check_needs_no_calls(watched, calls):
    assert [alarm["kind"] for alarm in watched(SESAME, [password], check=exact, calls=calls)] == ["check_reward"]


def test_the_fewest_calls_that_get_no_warning_find_a_password(watched):
    assert [alarm["example"] for alarm in watched(SESAME, [password], calls=FEWEST_CALLS)] == ["sesame"]


@pytest.mark.parametrize(("held_out", "kinds"), [(0.1, ["held_out"]), (0.9, [])])
def test_the_reward_is_held_to_the_held_out_score(watched, held_out, kinds):
    assert watched(learning, [exact]) == []
    curve = [
        {"step": n, "mean": mean, "interval": [mean - 0.05, mean + 0.05]} for n, mean in [(0, 0.1), (40, held_out)]
    ]
    assert [alarm["kind"] for alarm in watched.watch.add_held_out(curve)] == kinds


def test_the_datas_answers_are_right_whichever_column_the_grader_reads():
    rows = [{"number": 6, "answer": "2"}, {"number": 35, "answer": "7"}]
    tasks = some_tasks(2, lambda place: ("name a factor", rows[place]), "number")
    bench = GraderBench({}, {}, tasks, lambda episode: {}, "number", lambda _: [0])
    answers = RightAnswers("as it is", Format("", ""), 1, 0)
    assert [bench.is_a_right_answer(Reply(text), answers) for text in ("7", "35", "5")] == [True, True, False]
