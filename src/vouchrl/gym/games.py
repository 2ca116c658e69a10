"""Playing episodes on a server, whatever its protocol.

They advance turn by turn together, in waves that fit the server's capacity. One that meets a fault is played again.
"""

import abc
import copy
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from vouchrl.core.episode import End, Environment, Episode, Message, Policy, Score, Tool
from vouchrl.core.errors import Fault, PermanentFault
from vouchrl.core.prompts import with_system
from vouchrl.core.retry import pause_or_raise, retrying
from vouchrl.core.tables import Row
from vouchrl.evidence.canonical import digest, plain
from vouchrl.grading.scores import distinct_names
from vouchrl.gym.client import Endpoint, Outcome, Session
from vouchrl.gym.replicas import MovingSession, Replicas
from vouchrl.gym.rows import Rows
from vouchrl.gym.rules import Rules
from vouchrl.gym.tools import Toolbox

FACTS = ("seed", "actions", "observations", "env_rewards")
"""What graders are told of an episode on a server, beside the columns of its row."""

SEEDS = "seeds"
"""The topic of the warnings that a server ignores its seeds."""

_PLAYS_BY_LUCK = (
    "the server answers the same reset and actions differently, so a group's samples play different games, "
    "and their advantages measure luck too; it seems to ignore seeds"
)

log = logging.getLogger(__name__)


class Graders(Protocol):
    """The user's own graders of an episode on a server."""

    names: list[str]

    def set_trainer_state(self, state: Any, log_hooks: Mapping[str, Any]) -> None: ...

    def grade(self, episodes: Sequence[Episode], columns: Sequence[Row]) -> list[list[Score]]:
        """For each episode, the score of each grader."""


@dataclass
class Game:
    """An episode in play."""

    episode: Episode
    session: MovingSession
    row: Row
    has_tool_calls: bool
    """Whether the chat template offers the actions as tools."""
    toolbox: Toolbox | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    """The answer to the reset, followed by that to each step."""
    answer: str = ""
    """What the policy is to be told next."""
    transcript: list[dict[str, Any]] = field(default_factory=list)
    """The episode so far, for a server that is sent all of it at the end."""
    total: Score = None
    components: dict[str, Score] = field(default_factory=dict)
    fault: Fault | None = None
    over: bool = False


class ServerEnvironment(Environment):
    """A server and its replicas, with the user's `rows` as its tasks if there are any.

    Attributes:
        components: the names of the parts of the server's reward, which are recorded beside their sum.
    """

    conversational = True
    schema: dict[str, Any]
    graders: Graders | None = None
    components: Sequence[str] = ()

    def __init__(self, endpoint: Endpoint | Sequence[Endpoint], rules: Rules, rows: Rows | None = None) -> None:
        endpoints = [endpoint] if isinstance(endpoint, Endpoint) else endpoint
        self.replicas = Replicas(endpoints, rules.max_connections, rules.reconnect_timeout)
        self.rules, self.rows, self.scenarios = rules, rows, rules.curriculum
        self.training_tasks = len(rows.training) if rows else None
        self.held_out_tasks = len(rows.held_out) if rows else rules.eval_episodes
        self._warned: set[str] = set()
        self.schema = retrying(self._first_schema, rules.retries)
        self._connect()
        self._name_rewards()

    @abc.abstractmethod
    def _connect(self) -> None:
        """Learn from the server what playing needs, beyond its schema."""

    @abc.abstractmethod
    def description(self) -> dict[str, Any]:
        """What the server says of itself, for its identity."""

    @abc.abstractmethod
    def trace(self, seed: int) -> list[Any]:
        """What the policy would see and earn with a few fixed actions, for its identity."""

    @abc.abstractmethod
    def _reset(self, game: Game) -> None: ...

    @abc.abstractmethod
    def _opening(self, game: Game) -> tuple[list[Message], list[Tool], str]:
        """The prompt, with the actions as tools and as instructions."""

    @abc.abstractmethod
    def _act(self, game: Game) -> End | None:
        """Do as the policy's last reply says. Returns why the episode has ended, if it has."""

    @abc.abstractmethod
    def _pay(self, game: Game, end: End) -> None:
        """Set what the server pays for a game that has ended."""

    def _prepare(self, episodes: Sequence[Episode]) -> None:
        """Ask the server what has to be known before these episodes take up its sessions."""

    @property
    def endpoint(self) -> Endpoint:
        """The first replica that has not been lost."""
        return self.replicas.live()[0]

    def at(self, endpoint: Endpoint, **changes: Any) -> Self:
        """The same tasks on another server, under rules with these `changes`, and without graders."""
        return type(self)(endpoint, dataclasses.replace(self.rules, **changes), self.rows)

    def graded_by(self, graders: Graders) -> Self:
        other = copy.copy(self)
        other.graders = graders
        other._name_rewards()
        return other

    def _name_rewards(self) -> None:
        own = [*self.components, *(self.graders.names if self.graders else ())]
        self.reward_names = ["env", *distinct_names(["env", "invalid_actions", *own])[2:], "invalid_actions"]

    def set_trainer_state(self, state: Any, log_hooks: Mapping[str, Any]) -> None:
        if self.graders:
            self.graders.set_trainer_state(state, log_hooks)

    def _first_schema(self) -> dict[str, Any]:
        while True:
            endpoint = self.endpoint
            try:
                return endpoint.schema()
            except Fault as fault:
                self.replicas.lose(endpoint, fault)
                if self.endpoint is endpoint:
                    raise

    def admit_one(self) -> Session:
        """A session, once the server has room for it."""
        with ThreadPoolExecutor(1) as pool:
            return self.replicas.admit(pool, 1)[0]

    def row_of(self, episode: Episode) -> Row:
        return self.rows.at(episode.task or 0, episode.held_out) if self.rows else {}

    def play(self, episodes: Sequence[Episode], policy: Policy) -> None:
        waiting, failures, ended = list(episodes), Counter[str](), dict[int, Game]()
        has_tool_calls = self.rules.actions == "auto" and policy.can_call_tools()
        self._prepare(episodes)
        with ThreadPoolExecutor(self.rules.max_connections) as pool:
            while waiting:
                sessions = retrying(lambda: self.replicas.admit(pool, len(waiting)), self.rules.retries)
                games = [
                    Game(episode, MovingSession(self.replicas, session), self.row_of(episode), has_tool_calls)
                    for episode, session in zip(waiting, sessions, strict=False)
                ]
                del waiting[: len(games)]
                try:
                    self._play_wave(pool, games, policy)
                finally:
                    wait([pool.submit(game.session.close) for game in games])
                ended |= {id(game.episode): game for game in games}
                if lost := [game for game in games if game.fault]:
                    failures.update(game.episode.id for game in lost)
                    worst = max(lost, key=lambda g: (isinstance(g.fault, PermanentFault), failures[g.episode.id]))
                    assert worst.fault is not None
                    time.sleep(pause_or_raise(worst.fault, failures[worst.episode.id], self.rules.retries))
                    for game in lost:
                        game.episode.restart()
                    waiting[:0] = [game.episode for game in lost]
        self._score([ended[id(episode)] for episode in episodes])
        self.settle_groups(episodes, lambda own: [own])
        if _differ_by_luck(episodes):
            self.warn_once(_PLAYS_BY_LUCK, SEEDS)

    def _play_wave(self, pool: ThreadPoolExecutor, games: list[Game], policy: Policy) -> None:
        def together(move: Callable[[Game], None], players: list[Game]) -> list[Game]:
            list(pool.map(lambda game: _attempt(move, game), players))
            return [game for game in players if not game.over]

        live = together(self._reset, games)
        for game in live:
            prompt, tools, instructions = self._opening(game)
            is_described = self.rules.describe_actions and not game.has_tool_calls
            system = "\n\n".join(filter(None, [self.rules.system_prompt, instructions * is_described]))
            policy.begin(game.episode, with_system(prompt, system), tools if tools and game.has_tool_calls else None)
        while live:
            live = self._reply_and_step(pool, live, policy)
            if cramped := [game for game in live if not policy.observe(game.episode, _answer(game))]:
                together(lambda game: self._finish(game, "context"), cramped)
                live = [game for game in live if not game.over]

    def _reply_and_step(self, pool: ThreadPoolExecutor, live: list[Game], policy: Policy) -> list[Game]:
        """Send each action as soon as its reply ends, unless overlap is off. Returns the games that go on.

        The next turn still waits for every answer. A sample's rounding depends on which others it is computed with, so
        a batch made of whoever had answered first would make the run depend on timing.
        """
        games, moves = {id(game.episode): game for game in live}, list[Future[None]]()

        def send(episodes: Sequence[Episode]) -> None:
            moves.extend(pool.submit(_attempt, self._step, games[id(episode)]) for episode in episodes)

        try:
            if self.overlap == "off":
                policy.reply(episodes := [game.episode for game in live])
                send(episodes)
            else:
                policy.reply([game.episode for game in live], send)
        finally:
            wait(moves)
        for move in moves:
            move.result()
        return [game for game in live if not game.over]

    def _step(self, game: Game) -> None:
        episode, end = game.episode, self._act(game)
        if end or len(episode.actions) >= ((episode.held_out and self.rules.eval_max_turns) or self.rules.max_turns):
            self._finish(game, end or "max_turns")

    def _finish(self, game: Game, end: End) -> None:
        self._pay(game, end)
        game.episode.end, game.over = end, True

    def _score(self, games: Sequence[Game]) -> None:
        episodes = [game.episode for game in games]
        own = self.graders.grade(episodes, list(map(_columns, games))) if self.graders else [[] for _ in games]
        for game, graded in zip(games, own, strict=True):
            scores = [game.total, *map(game.components.get, self.components), *graded, self._penalty(game.episode)]
            game.episode.scores = dict(zip(self.reward_names, scores, strict=True))

    def _penalty(self, episode: Episode) -> float:
        return episode.actions.count(None) * self.rules.invalid_action_reward + 0.0

    def settle_groups(self, episodes: Sequence[Episode], all_gather: Callable[[Any], list[Any]]) -> None:
        """An episode that was cut short before any reward gets 0, if another episode of its group got a reward.

        If none did, the group is left without a score, but for that of any graders.
        """
        own = {e.group for e in episodes if e.scores["env"] is not None and any(a is not None for a in e.actions)}
        paid = set().union(*all_gather(own))
        for episode in episodes:
            if episode.scores["env"] is None and episode.group in paid:
                episode.scores |= {"env": 0.0, "invalid_actions": self._penalty(episode)}
            elif episode.scores["env"] is None and not self.graders:
                episode.scores = dict.fromkeys(self.reward_names)
                self.warn_once(
                    "some episodes ended with only null rewards (or NaN, which is sent alike) and are left unscored; "
                    'raise env.max_turns, or set env.null_reward = "zero"'
                )

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            log.warning(message)


def refusal(mistake: Exception) -> str:
    """What the policy is told of a reply that is no action."""
    return f"That is not a valid action: {mistake}."


def _attempt(move: Callable[[Game], None], game: Game) -> None:
    try:
        move(game)
    except Fault as fault:
        game.fault, game.over = fault, True
    if game.over:
        game.session.close()


def _answer(game: Game) -> Message:
    if calls := game.episode.messages[-1].get("tool_calls"):
        return {"role": "tool", "name": calls[0]["function"]["name"], "content": game.answer}
    return {"role": "user", "content": game.answer}


def _columns(game: Game) -> Row:
    """A row's own columns win over the `FACTS` of the same names."""
    observations, rewards = [one.observation for one in game.outcomes], [one.reward for one in game.outcomes[1:]]
    facts = (game.episode.reset.get("seed"), game.episode.actions, observations, rewards)
    return dict(zip(FACTS, facts, strict=True)) | game.row


def _differ_by_luck(episodes: Sequence[Episode]) -> bool:
    """Whether two episodes of one group were told different things after the same actions."""
    told: dict[str, Any] = {}
    for episode in episodes:
        texts = [episode.prompt, *(message["content"] for message in episode.messages[1::2])]
        for turn, text in enumerate(texts):
            if None in episode.actions[:turn]:  # what a mistake is told depends on the mistake
                break
            if told.setdefault(digest(plain([episode.group, episode.task, episode.actions[:turn]])), text) != text:
                return True
    return False
