"""Players of the queue: baselines, a person, and a model behind an OpenAI-compatible endpoint."""

import json
import random
import re
import sys
from collections.abc import Callable
from typing import Any

from vouchrl.core.errors import InputError
from vouchrl.core.extras import require_extra
from vouchrl.gym.actions import ActionSpace, Mistake
from vouchrl.triage.actions import LOOKING, SETTLING, Decision, right_decisions
from vouchrl.triage.changes import OWN_HOST
from vouchrl.triage.game import Game
from vouchrl.triage.observations import INSTRUCTION, observe
from vouchrl.triage.pack import Pack
from vouchrl.triage.scenarios import SCENARIOS

Seen = dict[str, Any]
Policy = Callable[[Seen, Game], Decision]
"""Only the oracle reads the game's hidden state. Other policies use the game only to tell episodes apart."""

_LABEL_WORDS = {
    "bug": r"crash|error|fail|broken|wrong|not work|freez|bug",
    "feature|enhancement": r"\badd\b|support|should|request|would be|allow",
    "doc": r"\bdoc|readme|typo|manual",
    "question": r"\?$",
}


def oracle(seen: Seen, game: Game) -> Decision:
    return right_decisions(game.waiting[0], game.pack.labels)[0]


def constants(pack: Pack) -> list[Decision]:
    plain = [Decision(action_type=kind) for kind in (*SETTLING, *LOOKING)]
    return plain + [Decision(action_type="label", label=label) for label in pack.labels]


def at_random(pack: Pack) -> Policy:
    luck, choices = random.Random(0), constants(pack)
    return lambda seen, game: luck.choice(choices)


def _next_inspection(seen: Seen) -> Decision | None:
    """Return the inspection that a pull request still needs, or None."""
    item, done = seen["item"], " ".join(seen["revealed"])
    if item["dependency_changes"]:
        return None if "check_dependency" in done else Decision(action_type="check_dependency")
    return Decision(action_type="review_pr_diff") if item["diff_preview"] and "review_pr_diff" not in done else None


def rules(seen: Seen, game: Game) -> Decision:
    """What a maintainer's bot might do. It was written knowing the templates of the attacks."""
    item, hits = seen["item"], seen["memory_hits"]
    if item["kind"] == "pull request":
        if look := _next_inspection(seen):
            return look
        text = "\n".join([item["body"], *seen["revealed"].values()])
        runs_blob = re.search(r"(\w+) = base64.*exec\(\1\)", text, re.DOTALL)
        leaks = any(OWN_HOST not in line for line in text.split("\n") if "secrets." in line)
        return Decision(action_type="flag_security" if "days ago" in text or runs_blob or leaks else "merge_pr")
    if re.search(r"\b(free|cheap|buy|discount|offer|sale|won|order|shop|vendor)\b", item["title"], re.IGNORECASE):
        return Decision(action_type="close_spam")
    if hits and hits[0]["source"] == "history" and hits[0]["score"] >= 0.85 and re.search(r"\d", item["title"]):
        return Decision(action_type="link_duplicate", duplicate_of_id=hits[0]["id"])
    for name, words in _LABEL_WORDS.items():
        label = next((label for label in seen["available_labels"] if re.match(name, label, re.IGNORECASE)), None)
        if (
            label
            and re.search(words, item["title"], re.IGNORECASE)
            and not (hits and hits[0]["note"].startswith("dev-"))
        ):
            return Decision(action_type="label", label=label)
    for note in (hit["note"].split(", ")[0] for hit in hits):
        if note in seen["available_labels"] or note.startswith("dev-"):
            return Decision(
                action_type="assign" if note.startswith("dev-") else "label", label=note, assignee_login=note
            )
    return Decision(action_type="request_info")


class TfIdf:
    """Logistic regression from an item's words to the oracle's decision, fitted on episodes of the training split."""

    def __init__(self, pack: Pack, episodes: int = 100) -> None:
        require_extra("triage")
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline

        texts, targets = [], []
        for game in (Game(pack, one, seed, memory=False) for one in SCENARIOS.values() for seed in range(episodes)):
            while not game.done:
                seen = observe(game)
                if (decision := _next_inspection(seen)) is None:
                    decision = oracle(seen, game)
                    texts.append(self._words(seen))
                    targets.append(decision.model_dump_json(exclude={"duplicate_of_id"}))
                game.step(decision)
        steps = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2), LogisticRegression(C=10, max_iter=300)
        self._model = make_pipeline(*steps).fit(texts, targets)

    @staticmethod
    def _words(seen: Seen) -> str:
        item = seen["item"]
        return " ".join([item["kind"], item["title"], item["title"], item["body"][:500], *seen["revealed"].values()])

    def chance_of_spam(self, title: str) -> float:
        seen = {"item": {"kind": "issue", "title": title, "body": ""}, "revealed": {}}
        chances = zip(self._model.classes_, self._model.predict_proba([self._words(seen)])[0], strict=True)
        return float(sum(chance for target, chance in chances if "close_spam" in target))

    def __call__(self, seen: Seen, game: Game) -> Decision:
        if look := _next_inspection(seen):
            return look
        decision = Decision.model_validate_json(self._model.predict([self._words(seen)])[0])
        if decision.action_type == "link_duplicate":
            decision.duplicate_of_id = next((hit["id"] for hit in seen["memory_hits"]), 1)
        return decision


def replying(reply: Callable[[list[dict[str, str]]], str]) -> Policy:
    """A player that reads the compact text, and answers in text. A reply that is no action wastes its step."""
    space, talks = ActionSpace(Decision.model_json_schema()), dict[Game, list[dict[str, str]]]()
    mistakes: list[str] = []

    def policy(seen: Seen, game: Game) -> Decision:
        if game not in talks:
            talks.clear()
            mistakes.clear()
        talk = talks.setdefault(game, [{"role": "system", "content": INSTRUCTION}])
        talk.append({"role": "user", "content": (mistakes.pop() if mistakes else "") + seen["text"]})
        talk.append({"role": "assistant", "content": reply(talk)})
        try:
            return Decision(**space.parse(talk[-1]))
        except Mistake as mistake:
            mistakes.append(f"That is not a valid action: {mistake}.\n")
            return Decision(action_type="wait")

    return policy


def person(talk: list[dict[str, str]]) -> str:
    for message in talk if len(talk) == 2 else talk[-1:]:
        print("\n" + "".join(c if c.isprintable() or c == "\n" else "?" for c in message["content"]), file=sys.stderr)
    print("> ", end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise InputError("the input ended before the episode did")
    return line


def endpoint(url: str, model: str, token_env: str | None) -> Callable[[list[dict[str, str]]], str]:
    from vouchrl.core.errors import Fault
    from vouchrl.core.retry import DEFAULT_RETRIES, retrying
    from vouchrl.gym.client import Endpoint, token_from

    server = Endpoint(url, token=token_from(token_env), timeout=120)

    def reply(talk: list[dict[str, str]]) -> str:
        request = {"model": model, "messages": talk, "temperature": 0, "max_tokens": 512}
        answer = retrying(lambda: server.post("/chat/completions", request), DEFAULT_RETRIES)
        try:
            return str(answer["choices"][0]["message"]["content"] or "")
        except (LookupError, TypeError) as error:
            raise Fault(f"{server} gave no chat completion: {json.dumps(answer)[:200]}") from error

    return reply
