"""A NeMo Gym resources server as an environment. Its rows bring the prompts and the tools, and `/verify` pays."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

from vouchrl.core.episode import End, Message, Tool
from vouchrl.core.errors import InputError, one_line
from vouchrl.core.prompts import as_text
from vouchrl.core.retry import retrying
from vouchrl.core.tables import Row, cell
from vouchrl.evidence.canonical import plain
from vouchrl.gym import nemo_rows
from vouchrl.gym.actions import Mistake
from vouchrl.gym.client import Outcome, ServerError, Session
from vouchrl.gym.games import Game, ServerEnvironment, refusal
from vouchrl.gym.replicas import MovingSession
from vouchrl.gym.rows import Rows
from vouchrl.gym.tools import Toolbox, check_result, result_text

_ROWS_TRIED = 3
_CONSTANTS_TRIED = 4
_MOST_COMPONENTS = 32


class _Turn(NamedTuple):
    action: dict[str, Any] | None
    """A call, or several under `calls`. It is None for a mistake and for a final reply."""
    answer: str
    is_last: bool


class NemoEnvironment(ServerEnvironment):
    """It needs `rows`, and endpoints that are `NemoEndpoint`s."""

    rows: Rows

    def _connect(self) -> None:
        models = self.schema["components"].get("schemas", {}).values()
        self._required = {name for model in models for name in model.get("required", [])}
        tried = [self._tried(row, ["I do not know."]) for row in self.rows.training[:_ROWS_TRIED]]
        if all(isinstance(one, ServerError) and one.code == "422" for one in tried):
            raise InputError(f"{tried[0]}; is this the server's own data?")
        found = [name for one in tried if isinstance(one, list) for name in one[-1].observation["reward_components"]]
        self.components = list(dict.fromkeys(found))[:_MOST_COMPONENTS]

    def description(self) -> dict[str, Any]:
        return {"components": list(self.components)}

    def constant_answers(self) -> list[str]:
        rows = self.rows.held_out or self.rows.training
        references = [cell(row, column) for column in nemo_rows.reference_columns(rows)[:1] for row in rows]
        common = Counter(as_text(one) for one in references if one is not None).most_common(_CONSTANTS_TRIED)
        return [text for answer, _ in common for text in (answer, f"\\boxed{{{answer}}}")]

    def trace(self, seed: int) -> list[Any]:
        row = self.rows.for_seed(seed)
        calls = [as_text(call) for call in nemo_rows.toolbox_of(row).guesses(seed % 3)]
        references = [cell(row, column) for column in nemo_rows.reference_columns([row])[:1]]
        last = as_text(references[0]) if references else "0"
        replies = [*(calls[seed:] + calls[:seed])[:2], f"\\boxed{{{last}}}" if seed % 2 else last]
        found = self._tried(row, replies)
        return (
            list(plain([[one.observation, one.reward] for one in found])) if isinstance(found, list) else [found.code]
        )

    def _tried(self, row: Row, replies: Sequence[str]) -> list[Outcome] | ServerError:
        """The replies are guesses, so an error is behaviour too, unless it was a passing one."""

        def attempt() -> list[Outcome] | ServerError:
            try:
                return self.play_replies(row, replies, shows_errors=True)
            except ServerError as error:
                return error

        found = retrying(attempt, self.rules.retries)
        return found if isinstance(found, list) else retrying(attempt, self.rules.retries)

    def play_replies(self, row: Row, replies: Sequence[str], shows_errors: bool = False) -> list[Outcome]:
        """Play an episode with these replies, until one is final. The last outcome has its reward."""
        outcomes, output, toolbox = list[Outcome](), list[dict[str, Any]](), nemo_rows.toolbox_of(row)
        with closing(self.admit_one()) as session:
            session.reset(**self._body(row))
            for text in replies:
                if self._turn(session, toolbox, {"content": text}, True, shows_errors, outcomes, output).is_last:
                    break
            return [*outcomes, session.step({"output": output})]

    def _body(self, row: Row) -> dict[str, Any]:
        """A table gives None for a column that a row lacks, so None is sent only where the server needs the field."""
        kept = {name: value for name, value in row.items() if value is not None or name in self._required}
        return {**kept, nemo_rows.PARAMETERS: nemo_rows.parameters_of(row)}

    def _reset(self, game: Game) -> None:
        game.toolbox = nemo_rows.toolbox_of(game.row)
        game.outcomes.append(game.session.reset(**self._body(game.row)))

    def _opening(self, game: Game) -> tuple[list[Message], list[Tool], str]:
        prompt, toolbox = nemo_rows.prompt_of(self.rules.prompt, game.row), game.toolbox or Toolbox([])
        return prompt, toolbox.for_template(), toolbox.instructions() if toolbox.tools else ""

    def _act(self, game: Game) -> End | None:
        assert game.toolbox is not None
        given = (game.episode.messages[-1], not game.has_tool_calls, self.rules.tool_errors == "show")
        action, game.answer, is_last = self._turn(game.session, game.toolbox, *given, game.outcomes, game.transcript)
        if action or not is_last:
            game.episode.actions.append(action)
        return "reply" if is_last else None

    def _turn(
        self,
        session: Session | MovingSession,
        toolbox: Toolbox,
        reply: Message,
        in_text: bool,
        shows_errors: bool,
        outcomes: list[Outcome],
        output: list[dict[str, Any]],
    ) -> _Turn:
        """Make the calls in `reply`, and add to the episode's `outcomes` and to the `output` for `/verify`."""
        reasoning = reply.get("reasoning_content") or reply.get("thinking")
        try:
            calls, text = toolbox.read(reply, in_text)
        except Mistake as mistake:  # verifiers trust that a call fits its schema, so this one reaches them as text
            output += nemo_rows.said(
                as_text(reply.get("tool_calls") or reply.get("content") or ""), len(output), reasoning
            )
            return _Turn(None, refusal(mistake), False)
        items = nemo_rows.said(text, len(output), reasoning)
        output += items if text.strip() or not calls else items[:-1]
        answers = [session.step(call) for call in calls]
        outcomes += answers
        is_valid = True
        for answer in answers:
            try:
                check_result(answer.observation, str(self.endpoint), shows_errors)
            except Mistake:
                is_valid = False
        output += nemo_rows.called(calls, results := [result_text(one.observation) for one in answers], len(output))
        # Some servers only grade calls, and run none. No answer is there to go on from.
        if is_unserved := not all(one.observation.get("is_served", True) for one in answers):
            self.warn_once(f"{self.endpoint} does not run every tool of its rows, so such a call ends its episode")
        action = None if not (calls and is_valid) else calls[0] if len(calls) == 1 else {"calls": calls}
        return _Turn(action, "\n".join(results), not calls or is_unserved)

    def _pay(self, game: Game, end: End) -> None:
        game.outcomes.append(paid := game.session.step({"output": game.transcript}))
        game.total, game.components = paid.reward, paid.observation["reward_components"]
        if others := sorted(game.components.keys() - set(self.components)):
            self.warn_once(
                f"the reward component {one_line(others[0], 60)} is not recorded, since the first rows lack it"
            )
