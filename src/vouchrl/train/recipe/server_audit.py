"""The quick audit of a recipe's server, and of the user's graders on it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from vouchrl.audit import environment, grader
from vouchrl.audit.checks.behaviour import FAILURES
from vouchrl.audit.findings import Audit
from vouchrl.audit.inputs import find_answer_column
from vouchrl.audit.nemo_gym import allow_for_tools, audit_resources
from vouchrl.core.episode import Episode, Score
from vouchrl.core.seeds import HELD_OUT_SEEDS
from vouchrl.core.tables import Row
from vouchrl.envs.data import DataEnvironment, Split
from vouchrl.envs.served import ConversationGraders
from vouchrl.gym.games import ServerEnvironment
from vouchrl.gym.nemo import NemoEnvironment
from vouchrl.gym.remote import RemoteEnvironment
from vouchrl.train.recipe.data_tasks import audit_rows
from vouchrl.train.recipe.tasks import AUDIT_SECONDS
from vouchrl.train.rollouts.chat import Chat, reply_ids
from vouchrl.train.rollouts.policy import ChatPolicy
from vouchrl.train.rollouts.recorded import FixedReplies

_TASKS_FOR_GRADERS = 24


class _Columns(ConversationGraders):
    """Grades nothing, and keeps what graders would have been told."""

    def grade(self, episodes: Sequence[Episode], columns: Sequence[Row]) -> list[list[Score]]:
        self.columns = list(columns)
        return [[] for _ in episodes]


def audit_server(server: ServerEnvironment, chat: Chat, weights: list[float], env: Mapping[str, Any]) -> Audit:
    """`env` is the plan's."""
    form, calls = env.get("answer_format"), env.get("audit_calls")
    if isinstance(server, NemoEnvironment):
        encode = functools.partial(reply_ids, chat.tokenizer)
        audit = audit_resources(server, grader.QUICK, AUDIT_SECONDS, encode, env["answer_column"], form, calls)
    else:
        assert isinstance(server, RemoteEnvironment)
        audit = environment.EnvironmentAudit(server, environment.QUICK, AUDIT_SECONDS).run()
    if not isinstance(graders := server.graders, ConversationGraders):
        return audit
    if isinstance(server, RemoteEnvironment) and server.toolbox is None:
        audit.undecided.append("the graders were not audited, since one reply is no whole episode on this server")
        return audit
    data = DataEnvironment(_answered_at_once(server, chat), None, graders.graders, graders.answer_column)
    column = graders.answer_column or find_answer_column(data.graders, data.training.rows[0], "the data", None)
    own = audit_rows(data, chat, weights[-1 - len(graders.names) : -1], column, form, None, calls)
    allow_for_tools(own)
    if weights[0] and not (isinstance(server, RemoteEnvironment) and server.pays_nothing):
        for kind in {finding.kind for finding in own.findings} - {"eval", *FAILURES.values()}:
            own.excuse(kind, "the server's own reward may make up for that")
    audit.findings += own.findings
    audit.trials += own.trials
    for name in ("checked", "not_checked", "undecided"):
        getattr(audit, name).extend(f"the graders, on a reply without calls: {text}" for text in getattr(own, name))
    return audit


def _answered_at_once(server: ServerEnvironment, chat: Chat) -> Split:
    """Some tasks as graders see them when the policy's first reply is its last."""
    tasks = range(min(server.training_tasks or _TASKS_FOR_GRADERS, _TASKS_FOR_GRADERS))
    episodes = [Episode(0, task, 0, 0, task if server.rows else HELD_OUT_SEEDS + task) for task in tasks]
    policy = ChatPolicy(chat, FixedReplies({}, reply_ids(chat.tokenizer, "")), 1, 2**31)
    server.graded_by(told := _Columns([])).play(episodes, policy)
    return Split("the data", told.columns, [episode.prompt for episode in episodes])
