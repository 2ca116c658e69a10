"""Whether a recipe's held-out scores are those of its starting and final models, and of the best constant answer."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from vouchrl.evidence.claims import Claims
from vouchrl.evidence.record import Record
from vouchrl.runs import held_out
from vouchrl.runs.ledger import Row, recorded_episode
from vouchrl.runs.plans import Plan
from vouchrl.runs.reported import differing_figure, reported_scores
from vouchrl.train.fast.admission import Admission
from vouchrl.train.models import bare
from vouchrl.train.rollouts.episodes import Rollouts
from vouchrl.train.rollouts.held_out import best_constant, model_figures, play_held_out
from vouchrl.train.rounding import other_rounding, precision_of
from vouchrl.train.samplers.decoding import Decoding, unsupported_settings
from vouchrl.train.samplers.prefix import PrefixSampler
from vouchrl.train.samplers.protocol import Sampler
from vouchrl.verify.draws import LOOSEST, Draws, end_fault, generation_settings
from vouchrl.verify.logits import Logits
from vouchrl.verify.regrade import Cannot, Grading


class ScoreCheck:
    """Each score is checked by a call of its own, since each needs another model in memory.

    Attributes:
        played: the episodes of each score that has been checked.
    """

    def __init__(self, record: Record, plan: Plan, grading: Grading | None, claims: Claims) -> None:
        self._record, self._plan, self._grading, self._claim = record, plan, grading, claims["held_out_scores"]
        self._scores, self._settings = reported_scores(record), generation_settings(plan, {}) | {"do_sample": False}
        self.played: dict[str, list[Row]] = {}

    def _player(self, step: int) -> tuple[Rollouts, Callable[[Sampler], list[Row]]]:
        grading, grpo, context = self._grading, self._plan["grpo"], self._plan["env"]["context"]
        if grading is None or grading.environment is None:
            raise Cannot("the run's graders or server could not be opened")
        if not grading.environment.held_out_tasks:
            raise Cannot("the run holds no copy of its held-out data; --data FILE gives it")
        limit = self._settings.get("max_new_tokens", grpo["max_completion_length"]) or context
        rollouts = Rollouts(grading.environment, grading.chat, limit, context, grpo["seed"], None)
        grading.environment.set_trainer_state(grading.state_when_scored(step), {})
        return rollouts, functools.partial(
            play_held_out, rollouts, grpo["generation_batch_size"], grpo["reward_weights"], step
        )

    def check_constant(self) -> None:
        if not self._scores:
            return
        figures, rows = best_constant(*self._player(0))
        stated = self._scores.get("constant", {"mean": None, "interval": None})
        figures |= held_out.summary(rows, self._plan["env"]["rewards"], stated.get("range")) if rows else {}
        kept = held_out.read_episodes(self._record.path.parent, "constant")
        if key := differing_figure(stated, figures):
            self._claim.problem(
                f"the {key} of the best constant answer is {figures[key]!r}, and not {stated.get(key)!r}"
            )
        elif kept is not None and differing_figure({"rows": kept}, {"rows": rows}):
            self._claim.problem("the episodes of the best constant answer are not those that it gives")
        self.played |= {"constant": rows} if rows else {}

    def check_model(self, name: str, model: Any) -> None:
        """`name` is "before" or "after"."""
        if name not in self._scores:
            return
        if model is None:
            raise Cannot(f"the model of the score {name!r} could not be loaded")
        if unknown := unsupported_settings(self._settings):
            raise Cannot(f"the generation setting {unknown[0]!r} is not one that verify can apply")
        plan, step = self._plan, self._record.predicate["step"] if name == "after" else 0
        model = model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu").eval()
        kind = Admission(model).sampler if plan["own_sampler"] else "another sampler"
        logits = Logits(model, kind is PrefixSampler, plan["grpo"]["per_device_train_batch_size"])
        decoding = Decoding.from_settings(self._settings, plan["grpo"]["temperature"])
        if (rows := held_out.read_episodes(self._record.path.parent, name)) is None:
            rows = self._generate_again(name, step, logits, decoding, kind)
        else:
            precision = "bfloat16" if plan["grpo"]["use_vllm"] else precision_of(model, plan)
            self._check_tokens(name, rows, Draws(logits, precision, None if isinstance(kind, str) else kind), decoding)
            self._check_rewards(name, step, rows)
        stated = self._scores[name]
        if key := differing_figure(stated, model_figures(rows, plan["env"]["rewards"], stated.get("range"))):
            self._claim.problem(f"the {key} of the score {name!r} is not the model's")
        self.played[name] = rows

    def _check_tokens(self, name: str, rows: list[Row], draws: Draws, decoding: Decoding) -> None:
        episodes = [recorded_episode(row, held_out=True) for row in rows]
        if fault := end_fault(episodes, self._plan, self._settings):
            self._claim.problem(f"in the score {name!r}, {fault}")
            return
        # On a device where our sampler failed its check, transformers sampled, and that gives no log-probabilities.
        has_fallen_back = self._plan["recorded"]["device"] != "cpu" and not all(e.logprobs for e in episodes)
        fit = draws.fit(episodes, decoding, has_logprobs=self._plan["own_sampler"] and not has_fallen_back)
        draws.allow_for_rounding(episodes, fit, decoding)
        if fit.errors.max() > draws.tolerance:
            self._claim.problem(
                f"in the score {name!r}, the reply to task {int(fit.errors.argmax())} is not the model's"
            )
        elif draws.tolerance > LOOSEST and fit.exact_tokens < fit.tokens:
            self._claim.cannot("rounding is too large to tell the model's replies from others")

    def _check_rewards(self, name: str, step: int, rows: list[Row]) -> None:
        self._player(step)
        assert self._grading is not None
        size, state = self._plan["grpo"]["generation_batch_size"], self._grading.state_when_scored(step)
        for first in range(0, len(rows), size):
            if found := self._grading.mismatch(rows[first : first + size], state, held_out=True):
                self._claim.problem(f"in the score {name!r}, {next(iter(found.values()))}")
                return

    def _generate_again(self, name: str, step: int, logits: Logits, decoding: Decoding, kind: Any) -> list[Row]:
        """For a run that kept no episodes. Rounding can turn a reply, so it is measured if the figures differ."""
        if isinstance(kind, str):
            raise Cannot("the run kept no held-out episodes, and our sampler cannot run its model")
        play, model = self._player(step)[1], bare(logits.model)
        rows, stated = play(kind(model, decoding)), self._scores[name]
        if differing_figure(stated, figures := model_figures(rows, self._plan["env"]["rewards"], stated.get("range"))):
            with other_rounding(model, precision_of(model, self._plan)):
                twins = [play(kind(model, decoding)) for _ in range(2)]
            moves = [
                abs((a["reward"] or 0) - (b["reward"] or 0)) for twin in twins for a, b in zip(rows, twin, strict=True)
            ]
            if any(moves) and abs((stated["mean"] or 0) - (figures["mean"] or 0)) <= 2 * sum(moves) / len(rows):
                raise Cannot(f"the score {name!r} is now {figures['mean']}, which rounding may explain")
        return rows

    def conclude(self) -> None:
        if self._scores and self._claim.is_open:
            count = sum(map(len, self.played.values()))
            self._claim.holds(f"{count} held-out episodes have the replies that the models give, and earn those scores")
