"""Playing episodes on an OpenEnv server.

They advance turn by turn together, in waves that fit the server's capacity. One that meets a fault is played again.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal

from vouchrl.core.episode import End, Environment, Episode, Message, Policy, Prompt, Score
from vouchrl.core.errors import Fault, InputError, PermanentFault, nearest, one_line
from vouchrl.core.prompts import as_text, fill, with_system
from vouchrl.core.retry import DEFAULT_RETRIES, pause_or_raise, retrying
from vouchrl.gym.actions import ActionSpace, Mistake
from vouchrl.gym.client import Endpoint, Outcome, ServerError, Session
from vouchrl.gym.replicas import MovingSession, Replicas
from vouchrl.gym.rewards import allows_null, episode_return

_LEGAL_FIELDS = ("legal_actions", "legal_moves", "valid_actions", "available_actions")
"""The fields in which servers list the legal actions. An error on an unlisted action counts as an invalid action."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Rules:
    """How episodes are played. Each is a key of a recipe's `[env]`."""

    reset: dict[str, Any] = field(default_factory=dict)
    eval_reset: dict[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    prompt: Prompt | None = None
    observation_fields: list[str] | None = None
    actions: Literal["auto", "text"] = "auto"
    describe_actions: bool = True
    curriculum: list[str] = field(default_factory=list)
    max_turns: int = 8
    eval_max_turns: int | None = None
    invalid_action_reward: float = -1.0
    null_reward: Literal["auto", "zero"] = "auto"
    eval_episodes: int = 64
    max_connections: int = 64
    retries: int = DEFAULT_RETRIES
    reconnect_timeout: float = 60.0

    def reset_for(self, scenario: str | None = None) -> dict[str, Any]:
        """Under a curriculum every reset names its scenario, the first by default, so the server's own never moves."""
        return {**({"scenario_id": scenario or self.curriculum[0]} if self.curriculum else {}), **self.reset}


@dataclass
class _Game:
    """An episode in play."""

    episode: Episode
    session: MovingSession
    rewards: list[Any] = field(default_factory=list)
    outcome: Outcome = field(default_factory=lambda: Outcome({}, None, False))
    mistake: str | None = None
    fault: Fault | None = None
    over: bool = False


class RemoteEnvironment(Environment):
    """Any OpenEnv server, as an `Environment`."""

    conversational = True
    training_tasks = None

    def __init__(self, endpoint: Endpoint | Sequence[Endpoint], rules: Rules) -> None:
        endpoints = [endpoint] if isinstance(endpoint, Endpoint) else endpoint
        self.replicas = Replicas(endpoints, rules.max_connections, rules.reconnect_timeout)
        self.rules = rules
        self.reward_names = ["env", "invalid_actions"]
        self.held_out_tasks, self.scenarios = rules.eval_episodes, rules.curriculum
        self.schema = retrying(self._first_schema, rules.retries)
        self._warned: set[str] = set()
        known = (self.schema.get("observation") or {}).get("properties")
        for name in rules.observation_fields or []:
            if known and name not in known:
                raise InputError(f"env.observation_fields: the server shows no {name!r}{nearest(name, known)}")
        is_mcp = ActionSpace.calls_mcp_tools(self.schema["action"])
        self.actions = ActionSpace(self.schema["action"], retrying(self._mcp_tools, rules.retries) if is_mcp else None)

    @property
    def endpoint(self) -> Endpoint:
        """The first replica that has not been lost."""
        return self.replicas.live()[0]

    def _first_schema(self) -> dict[str, Any]:
        while True:
            endpoint = self.endpoint
            try:
                return endpoint.schema()
            except Fault as fault:
                self.replicas.lose(endpoint, fault)
                if self.endpoint is endpoint:
                    raise

    def constant_answers(self) -> list[str]:
        return self.actions.constants()

    def play(self, episodes: Sequence[Episode], policy: Policy) -> None:
        waiting = list(episodes)
        failures: Counter[str] = Counter()
        with ThreadPoolExecutor(self.rules.max_connections) as pool:
            while waiting:
                sessions = retrying(lambda: self.replicas.admit(pool, len(waiting)), self.rules.retries)
                games = [_Game(waiting.pop(0), MovingSession(self.replicas, session)) for session in sessions]
                try:
                    self._play_wave(pool, games, policy)
                finally:
                    wait([pool.submit(game.session.close) for game in games])
                if lost := [game for game in games if game.fault]:
                    failures.update(game.episode.id for game in lost)
                    worst = max(lost, key=lambda g: (isinstance(g.fault, PermanentFault), failures[g.episode.id]))
                    assert worst.fault is not None
                    time.sleep(pause_or_raise(worst.fault, failures[worst.episode.id], self.rules.retries))
                    for game in lost:
                        game.episode.restart()
                    waiting[:0] = [game.episode for game in lost]
        self.settle_groups(episodes, lambda own: [own])

    def admit_one(self) -> Session:
        """A session, once the server has room for it."""
        with ThreadPoolExecutor(1) as pool:
            return self.replicas.admit(pool, 1)[0]

    def _mcp_tools(self) -> list[dict[str, Any]] | None:
        with closing(self.admit_one()) as session:
            session.reset(**self.rules.reset_for(), seed=0)
            return session.step({"type": "list_tools"}).observation.get("tools")

    def _play_wave(self, pool: ThreadPoolExecutor, games: list[_Game], policy: Policy) -> None:
        def together(move: Callable[[_Game], None], players: list[_Game]) -> list[_Game]:
            list(pool.map(lambda game: _attempt(move, game), players))
            return [game for game in players if not game.over]

        use_tools = self.rules.actions == "auto" and policy.can_call_tools()
        parts = [
            self.rules.system_prompt,
            self.actions.instructions() if self.rules.describe_actions and not use_tools else None,
        ]
        system = "\n\n".join(part for part in parts if part)
        live = together(self._reset, games)
        for game in live:
            prompt = fill(self.rules.prompt or "{observation}", {"observation": self.shown(game.outcome)})
            policy.begin(game.episode, with_system(prompt, system), self.actions.tools() if use_tools else None)
        while live:
            if self.overlap == "off":
                policy.reply([game.episode for game in live])
                live = together(self._step, live)
            else:
                live = self._reply_and_step(pool, live, policy)
            if cramped := [game for game in live if not policy.observe(game.episode, self._answer(game))]:
                together(lambda game: self._finish(game, "context"), cramped)
                live = [game for game in live if not game.over]

    def _reply_and_step(self, pool: ThreadPoolExecutor, live: list[_Game], policy: Policy) -> list[_Game]:
        """Send each action as soon as its reply ends. Returns the games that go on.

        The next turn still waits for every answer. A sample's rounding depends on which others it is computed with, so
        a batch made of whoever had answered first would make the run depend on timing.
        """
        games, moves = {id(game.episode): game for game in live}, list[Future[None]]()

        def send(episodes: Sequence[Episode]) -> None:
            moves.extend(pool.submit(_attempt, self._step, games[id(episode)]) for episode in episodes)

        try:
            policy.reply([game.episode for game in live], send)
        finally:
            wait(moves)
        for move in moves:
            move.result()
        return [game for game in live if not game.over]

    def _reset(self, game: _Game) -> None:
        episode = game.episode
        episode.reset = {
            **self.rules.reset_for(episode.scenario),
            **(self.rules.eval_reset if episode.held_out else {}),
            "seed": episode.task,
        }
        game.outcome = game.session.reset(**episode.reset)
        if game.outcome.done:
            raise Fault(f"{self.endpoint} ended the episode with seed {episode.task} before its first action")

    def _step(self, game: _Game) -> None:
        episode, action = game.episode, None
        try:
            action = self.actions.parse(episode.messages[-1])
            game.outcome, game.mistake = _send(game.session, action, game.outcome), None
            game.rewards.append(game.outcome.reward)
        except Mistake as mistake:
            action, game.mistake = None, str(mistake)
        except ServerError as error:
            if action is None or not self._was_ended_by(action, game.session, error):
                raise
            episode.actions.append(None)
            self._finish(game, "refused")
            return
        episode.actions.append(action)
        if game.outcome.done:
            self._finish(game, "done")
        elif len(episode.actions) >= ((episode.held_out and self.rules.eval_max_turns) or self.rules.max_turns):
            self._finish(game, "max_turns")

    def _was_ended_by(self, action: dict[str, Any], session: MovingSession, error: ServerError) -> bool:
        """Whether the server dropped `session` because a validator of its own rejected `action`.

        The SDK cannot encode a validator's `ValueError`, be it an action's or an observation's, and ends the session.
        With a forbidden field added the action never reaches the environment, so the same error then points at it.
        """
        if error.code != "SESSION_ERROR" or self.schema["action"].get("additionalProperties") is not False:
            return False
        session.close()
        with closing(self.admit_one()) as probe:
            try:
                probe.step({**action, "not a field": None})
            except ServerError as again:
                return again.details == error.details
        return False

    def _finish(self, game: _Game, end: End) -> None:
        episode, penalty = game.episode, self.rules.invalid_action_reward
        total = episode_return(
            game.rewards,
            done=end == "done",
            nullable=allows_null(self.schema.get("observation")),
            null_is_zero=self.rules.null_reward == "zero",
        )
        episode.scores = self._scores(episode, total)
        episode.end, game.over = end, True
        if any(reward is not None and reward < penalty for reward in game.rewards):
            self._warn_once("a step can cost more than env.invalid_action_reward, so not acting pays; lower that key")

    def settle_groups(self, episodes: Sequence[Episode], all_gather: Callable[[Any], list[Any]]) -> None:
        """An episode that was cut short before any reward gets 0, if another episode of its group got a reward.

        If none did, the group is left without a score.
        """
        own = {e.group for e in episodes if e.scores["env"] is not None and any(a is not None for a in e.actions)}
        paid = set().union(*all_gather(own))
        for episode in episodes:
            if episode.scores["env"] is None and episode.group in paid:
                episode.scores = self._scores(episode, 0.0)
            elif episode.scores["env"] is None:
                episode.scores = dict.fromkeys(self.reward_names)
                self._warn_once(
                    "some episodes ended with only null rewards (or NaN, which is sent alike) and are left unscored; "
                    'raise env.max_turns, or set env.null_reward = "zero"'
                )

    def _scores(self, episode: Episode, total: Score) -> dict[str, Score]:
        return {"env": total, "invalid_actions": episode.actions.count(None) * self.rules.invalid_action_reward + 0.0}

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    def shown(self, outcome: Outcome) -> str:
        """The observation as text. Metadata is left out unless asked for, since it often gives the answer away."""
        observation = outcome.observation
        names = self.rules.observation_fields or [name for name in observation if name != "metadata"]
        shown = {name: observation[name] for name in names if observation.get(name) not in (None, "", {})}
        if len(shown) == 1 and isinstance(only := next(iter(shown.values())), str):
            return only
        return "\n".join(f"{name}: {as_text(value)}" for name, value in shown.items())

    def _answer(self, game: _Game) -> Message:
        content = self.shown(game.outcome) if game.mistake is None else f"That is not a valid action: {game.mistake}."
        if calls := game.episode.messages[-1].get("tool_calls"):
            return {"role": "tool", "name": calls[0]["function"]["name"], "content": content}
        return {"role": "user", "content": content}


def _attempt(move: Callable[[_Game], None], game: _Game) -> None:
    try:
        move(game)
    except Fault as fault:
        game.fault, game.over = fault, True
    if game.over:
        game.session.close()


def _send(session: MovingSession, action: dict[str, Any], seen: Outcome) -> Outcome:
    """Step, telling the server's refusal of this action from a failure of its own. Both come as `VALIDATION_ERROR`."""
    try:
        return session.step(action)
    except ServerError as error:
        problems = error.details.get("errors") if error.code == "VALIDATION_ERROR" else None
        if isinstance(problems, list) and problems and all(_is_about(problem, action) for problem in problems):
            raise Mistake(one_line(str(problems[0].get("msg")), 160)) from error
        legal = next((seen.observation[name] for name in _LEGAL_FIELDS if seen.observation.get(name)), None)
        if error.code == "EXECUTION_ERROR" and isinstance(legal, list) and len(action) == 1:
            [value] = action.values()
            if value not in legal and all(type(one) is type(value) for one in legal):
                raise Mistake(f"the legal actions are {one_line(as_text(legal), 160)}") from error
        raise


def _is_about(problem: Any, action: dict[str, Any]) -> bool:
    """Whether the value that pydantic rejected is the action, or the part of it at the place that it names."""
    if not isinstance(problem, dict):
        return False
    value: Any = action
    for key in problem.get("loc", []):
        if (isinstance(value, dict) and key in value) or (isinstance(value, list) and key in range(len(value))):
            value = value[key]
    return bool(problem.get("input") == value)
