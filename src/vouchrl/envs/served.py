"""The user's own graders, on episodes that a server has played."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from vouchrl.core.episode import Episode, Message, Score
from vouchrl.core.tables import Row
from vouchrl.envs.data import grade_episodes
from vouchrl.grading.keywords import trainer_state
from vouchrl.grading.process import Grader
from vouchrl.grading.scores import distinct_names


class ConversationGraders:
    """Gives `graders` each episode's whole conversation. `answer_column` is as for rows alone."""

    def __init__(self, graders: Sequence[Grader], answer_column: str | None = None) -> None:
        self.graders, self.answer_column = graders, answer_column
        self.names = distinct_names([grader.name for grader in graders])
        self.set_trainer_state(trainer_state(), {})

    def set_trainer_state(self, state: Any, log_hooks: Mapping[str, Any]) -> None:
        self._trainer_state, self._log_hooks = state, log_hooks

    def grade(self, episodes: Sequence[Episode], columns: Sequence[Row]) -> list[list[Score]]:
        seen = [
            dataclasses.replace(one, messages=with_tool_calls(one.messages, one.actions), scores={}) for one in episodes
        ]
        graders = dict(zip(self.names, self.graders, strict=True))
        grade_episodes(seen, columns, graders, self._trainer_state, self.answer_column, **self._log_hooks)
        return [list(episode.scores.values()) for episode in seen]


def with_tool_calls(messages: Sequence[Message], actions: Sequence[dict[str, Any] | None]) -> list[Message]:
    """`messages` as a chat template with tools would have them, so that one grader suits every model."""
    messages = list(messages)
    for turn, action in enumerate(actions):
        calls = [
            call for call in (action or {}).get("calls") or [action] if isinstance(call, dict) and "tool_name" in call
        ]
        if calls and not messages[2 * turn].get("tool_calls"):
            functions = [{"name": call["tool_name"], "arguments": call.get("arguments")} for call in calls]
            messages[2 * turn] = messages[2 * turn] | {
                "tool_calls": [{"type": "function", "function": f} for f in functions]
            }
            if 2 * turn + 1 < len(messages):
                messages[2 * turn + 1] = messages[2 * turn + 1] | {"role": "tool", "name": functions[0]["name"]}
    return messages
