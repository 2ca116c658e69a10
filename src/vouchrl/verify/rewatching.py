"""Computing a run's alarms afterwards, from its ledger and its own graders or server."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from vouchrl.core.errors import Fault
from vouchrl.core.secrets import scrubbed_result
from vouchrl.core.text import StrPath
from vouchrl.envs.data import DataEnvironment
from vouchrl.evidence.claims import OF_A_RUN, Claims
from vouchrl.gym.games import ServerEnvironment
from vouchrl.runs.advantages import term_weights
from vouchrl.runs.alarms import Alarm, add_shares, own_curve
from vouchrl.runs.plans import Plan, has_own_rollout, overridden, rest_of
from vouchrl.train.compat import require_supported
from vouchrl.train.task_checks import RunData, read_given
from vouchrl.watch.bench import Bench
from vouchrl.watch.graders import data_bench, script_bench
from vouchrl.watch.seen import recorded_steps
from vouchrl.watch.servers import server_bench
from vouchrl.watch.settings import DEFAULT_CALLS
from vouchrl.watch.watch import Watch


def alarms_again(
    run: Path, plan: Plan, reward: Sequence[str], gym_url: str | None, data: Sequence[StrPath]
) -> list[Alarm]:
    require_supported()
    from vouchrl.train.rollouts.chat import reply_ids
    from vouchrl.verify.regrade import Cannot, Grading
    from vouchrl.verify.text import run_chat

    if plan["env"]["kind"] == "script" and (has_own_rollout(plan) or overridden(plan, "rewards")):
        raise Fault("the script played or shaped its own episodes, so their replies cannot be graded again")
    rows, weights = RunData(run, plan, read_given(data, run), True, Claims(OF_A_RUN)), term_weights(plan)
    encode, alarms = functools.partial(reply_ids, (chat := run_chat(run, plan)).tokenizer), list[Alarm]()
    with ExitStack() as stack:
        try:
            grading = Grading(run, plan, chat, rows, gym_url, reward, stack, is_quiet=True)
        except Cannot as error:
            raise Fault(f"cannot grade {run} again: {error}") from error
        bench: Bench
        if isinstance(grading.environment, ServerEnvironment):
            bench = server_bench(grading.environment, plan, encode)
        elif isinstance(grading.environment, DataEnvironment):
            bench = data_bench(grading.environment, grading.graders, weights, encode)
        else:
            bench = script_bench(rows.training or [], grading.graders, weights, encode)
        watch, curve = Watch(run, weights, bench, DEFAULT_CALLS), own_curve(run)
        for step, episodes in recorded_steps(run, weights):
            bench.set_trainer_state(grading.state_after(step - 1))
            alarms += watch.add_step(step, episodes)
            if watch.fault:
                raise Fault(watch.fault)
            add_shares(alarms, step, watch.shares() if episodes else {})
            if any(point["step"] == step for point in curve) and not rest_of(plan):
                alarms += watch.add_held_out([point for point in curve if point["step"] <= step])
    return list(scrubbed_result(alarms))
