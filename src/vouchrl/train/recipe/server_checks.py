"""Slips in how a recipe uses an OpenEnv server, which a few episodes of guessed actions show."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from vouchrl.audit.scripted_play import stable_leaves
from vouchrl.core.errors import InputError, nearest, one_line
from vouchrl.core.tables import has_column
from vouchrl.gym.games import SEEDS
from vouchrl.gym.remote import RemoteEnvironment
from vouchrl.gym.views import field_names

_SEEDS_TRIED = 4
_MOST_ARGUMENTS = 8

log = logging.getLogger(__name__)


def require_reward(server: RemoteEnvironment) -> None:
    if server.graders is None and server.rules.null_reward == "auto" and server.pays_nothing:
        raise InputError(
            f"{server.endpoint} pays nothing, so a reward is needed: name a grader with env.reward; "
            'if it does pay for work that guessed actions do not reach, set env.null_reward = "zero"'
        )


def warn_of_absent_fields(server: RemoteEnvironment) -> None:
    """For the names that the server's schema cannot vouch for: nested ones, and those of a tool server."""
    names = [name for name in server.rules.observation_fields or [] if "." in name or server.toolbox]
    seen = [outcome.observation for seed in range(2 if names else 0) for outcome in server.probe(seed).outcomes]
    for name in names:
        if not any(has_column(observation, name) for observation in seen):
            known = [path for observation in seen for path in field_names(observation)]
            log.warning("env.observation_fields names %r, which the server has not shown%s", name, nearest(name, known))


def warn_of_ignored(server: RemoteEnvironment, arguments: Collection[str], tries_seeds: bool) -> None:
    """Warn if the server ignores its seeds, or any of these reset `arguments`, of training or of held-out episodes."""
    training = [server.reset_arguments(seed) for seed in range(_SEEDS_TRIED)]
    own = [name for name in arguments if any(name in one for one in training)]
    if own or tries_seeds:
        _warn_of(server, training, own)
    if held_out := [name for name in arguments if name in server.rules.eval_reset and name not in own]:
        _warn_of(server, [one | server.rules.eval_reset for one in training], held_out)


def _warn_of(server: RemoteEnvironment, resets: Sequence[dict[str, Any]], names: Sequence[str]) -> None:
    pairs = [[_course(server, seed, reset) for _ in range(2)] for seed, reset in enumerate(resets)]
    unsteady = [path for first, second in pairs for path in first | second if first.get(path) != second.get(path)]
    if unsteady:
        server.warn_once(
            f"two sessions with the same seed and actions differ in {one_line(unsteady[0].partition(' ')[2], 80)}, "
            "so the server seems to ignore seeds; a group's samples then play different games, and their advantages "
            "measure luck too",
            SEEDS,
        )

    def matters(name: str) -> bool:
        for seed, (reset, (course, _)) in enumerate(zip(resets, pairs, strict=True)):
            other = _course(server, seed, {key: value for key, value in reset.items() if key != name})
            if any(course.get(path) != other.get(path) for path in (course.keys() | other.keys()) - set(unsteady)):
                return True
        return False

    for name in names[:_MOST_ARGUMENTS]:
        if not matters(name):
            log.warning(
                "the reset argument %r changed nothing in %d short episodes; OpenEnv drops unknown ones silently, "
                "so check its name",
                name,
                len(resets),
            )


def _course(server: RemoteEnvironment, seed: int, reset: dict[str, Any]) -> dict[str, Any]:
    """All that one episode shows, by step and field. The state is part of it, since it may hold a hidden word."""
    outcomes, error, state = server.probe(seed, reset)
    course = {f"end state.{path}": value for path, value in stable_leaves(state).items()} | {"end its errors": error}
    for step, outcome in enumerate(outcomes):
        fields = stable_leaves(outcome.observation) | {"the reward": outcome.reward, "done": outcome.done}
        course |= {f"{step} {path}": value for path, value in fields.items()}
    return course
