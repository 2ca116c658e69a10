"""Messages as tokens. A conversation only ever grows: what was sampled is never decoded and encoded again."""

import functools
import re
from typing import Any

from jinja2 import TemplateError
from trl.chat_template_utils import add_response_schema, parse_response, supports_tool_calling

from vouchrl.core.episode import Message, Prompt, Tool
from vouchrl.core.errors import InputError, one_line

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt else '' }}"
)
"""For a tokenizer that has no chat template."""

# Marks that pass through a template unchanged and do not occur in text.
_REPLY, _ANSWER, _QUOTE = (f"vouchrl{name}7d3f91c2" for name in ("reply", "answer", "quote"))
_QUOTED = re.compile(rf"{_QUOTE}(\d+)x")


class Chat:
    """`closes_twice` is for the runs that `runs.plans.closes_turns_twice` names."""

    def __init__(
        self, tokenizer: Any, stop_ids: list[int], template_kwargs: dict[str, Any], closes_twice: bool = False
    ) -> None:
        self.closes_twice = closes_twice
        self.tokenizer, self.stop_ids, self._template_kwargs = tokenizer, stop_ids, template_kwargs
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._controls = sorted({*tokenizer.all_special_tokens, *added}, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, self._controls)) or "(?!)")

    @functools.cached_property
    def can_call_tools(self) -> bool:
        """Whether the template renders tool calls, and there is a way to read them back."""
        if not supports_tool_calling(self.tokenizer):
            return False
        if not self._parses_responses():
            try:
                add_response_schema(self.tokenizer)
            except ValueError:
                return False
        return True

    def _parses_responses(self) -> bool:
        return any(getattr(self.tokenizer, name, None) for name in ("response_template", "response_schema"))

    def encode_prompt(self, prompt: Prompt, tools: list[Tool] | None = None) -> list[int]:
        if isinstance(prompt, str):
            return list(self.tokenizer(prompt, verbose=False)["input_ids"])
        return self._encode(self._render([self._quoted(message) for message in prompt], tools))

    def encode_answer(self, message: Message, turn_was_closed: bool) -> list[int]:
        """The tokens from the end of a reply, through the environment's `message`, to the start of the next reply."""
        reply: Message = {"role": "assistant", "content": _REPLY}
        if message["role"] == "tool":
            call = {"type": "function", "function": {"name": message["name"], "arguments": {"text": _REPLY}}}
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}

        def after_reply(answer: Message) -> str:
            _, found, rest = self._render([{"role": "user", "content": "?"}, reply, answer]).partition(_REPLY)
            if not found:
                raise InputError("the model's chat template drops earlier replies, so it cannot play several turns")
            return rest

        between = after_reply({**message, "content": _ANSWER}).partition(_ANSWER)[0]
        stops = [self.tokenizer.decode([token]) for token in self.stop_ids]
        place, stop = min(((between.index(s), s) for s in stops if s and s in between), default=(0, ""))
        if turn_was_closed and not self.closes_twice and (closer := self._control.search(between)):
            # A template may close a reply in the history with another token than the one that the model ends on.
            last = self._render([{"role": "user", "content": "?"}, reply], is_open=False).partition(_REPLY)[2]
            own = self._control.search(last)
            if own and own[0] in stops and own[0] != closer[0] and own.start() == closer.start():
                place, stop = closer.start(), closer[0]
        return self._encode(after_reply(self._quoted(message))[place + len(stop) * turn_was_closed :])

    def decode_reply(
        self, tokens: list[int], context: list[int], as_message: bool, tools: list[Tool] | None
    ) -> Message:
        if as_message and self._parses_responses():
            return {"role": "assistant", **parse_response(self.tokenizer, tokens, prefix=context, tools=tools)}
        return {"role": "assistant", "content": self.tokenizer.decode(tokens, skip_special_tokens=True)}

    def _render(self, messages: list[Message], tools: list[Tool] | None = None, is_open: bool = True) -> str:
        template = None if self.tokenizer.chat_template else PLAIN_TEMPLATE
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages,
                    tools=tools,
                    chat_template=template,
                    add_generation_prompt=is_open,
                    tokenize=False,
                    **self._template_kwargs,
                )
            )
        except TemplateError as error:
            if len(messages) > 1 and messages[0]["role"] == "system":  # some templates have no system role
                first = {**messages[1], "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
                return self._render([first, *messages[2:]], tools, is_open)
            raise InputError(f"the model's chat template refuses the messages: {one_line(error)}") from error

    def _quoted(self, message: Message) -> Message:
        """`message` with a mark for each control token that its text spells, so that it cannot end its own turn."""
        if not isinstance(content := message.get("content"), str):
            return message
        content = content.encode(errors="replace").decode().replace(_QUOTE, "")
        return {**message, "content": self._control.sub(lambda m: f"{_QUOTE}{self._controls.index(m[0])}x", content)}

    def _encode(self, rendered: str) -> list[int]:
        tokens: list[int] = []
        for number, piece in enumerate(_QUOTED.split(rendered)):
            is_quoted = number % 2 == 1
            text = self._controls[int(piece)] if is_quoted else piece
            tokens += self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=is_quoted, verbose=False
            )
        return tokens


def reply_ids(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a reply that no model wrote, for graders that read them."""
    return [*tokenizer(text, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id or 0]
