"""A script's batch. TRL drives it, with its own tools and rollout function, and this records it on episodes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from trl.trainer.utils import is_async_callable

from vouchrl.core.episode import Episode, Score
from vouchrl.core.errors import CheckFailed, Fault, VouchError
from vouchrl.core.seeds import derive_seed
from vouchrl.evidence.canonical import plain
from vouchrl.grading.scores import guarded, guarded_async
from vouchrl.train import ranks
from vouchrl.train.loss.checks import check_episode
from vouchrl.train.samplers.protocol import Request, Sample, Sampler
from vouchrl.train.trl.internals import patched
from vouchrl.train.trl.vllm import VllmSampler, as_floats


@dataclass
class ScriptRollout:
    episodes: list[Episode]
    new_sampler: Callable[..., Sampler | None] | None
    """Given the first turn's requests, and whether they have images. Where either is None, TRL samples by itself."""
    sampler: Sampler | None = None
    is_exact: bool = False
    turns: list[list[Sample]] = field(default_factory=list)

    def sample_turn(self, contexts: list[list[int]], limits: list[int], images: Any) -> Any:
        """Returns what TRL's `_generate_single_turn` does, or None if it has to be called."""
        # TRL's tool loop does not say which episodes a later turn is for, so those are seeded by their place in it.
        seeds = [derive_seed(episode.seed, len(self.turns)) for episode in self.episodes]
        requests = list(map(Request, contexts, seeds, limits))
        if self.new_sampler is not None:
            self.sampler, self.new_sampler = self.new_sampler(requests, has_images=any(images or ())), None
        if (sampler := self.sampler) is None:
            return None
        samples = sampler.sample(requests, images) if isinstance(sampler, VllmSampler) else sampler.sample(requests)
        self.turns.append(samples)
        self.is_exact, masks = sampler.is_exact, [list(sample.supports) for sample in samples]
        tokens, logprobs = [list(s.tokens) for s in samples], [list(s.logprobs) for s in samples]
        return tokens, logprobs, masks if all(masks) else None

    def record_generation(self, prompts: list[Any], output: tuple[Any, ...]) -> None:
        """Fill in the episodes from what TRL's `_generate` returned, and check them."""
        self.sampler = self.new_sampler = None  # this frees its cache before the forward passes that follow
        prompt_ids, completion_ids, masks, completions, logprobs, supports = output[:6]
        parts = {"prompts": prompt_ids, "completions": completion_ids, "masks": masks, "logprobs": logprobs}
        for name, part in parts.items():
            if part is not None and len(part) != len(prompts):
                raise CheckFailed(f"the rollout gave {len(part)} {name} for a batch of {len(prompts)}")
        for row, episode in enumerate(self.episodes):
            episode.prompt, episode.prompt_ids = prompts[row], list(map(int, prompt_ids[row]))
            episode.completion_ids = list(map(int, completion_ids[row]))
            episode.mask = [1] * len(completion_ids[row]) if masks is None else list(map(_mask_value, masks[row]))
            said = completions[row]
            episode.messages = [{"role": "assistant", "content": said}] if isinstance(said, str) else said
            episode.logprobs = None if logprobs is None else as_floats(logprobs[row])
            episode.entropies = (self.turns[0][row].entropies or None) if len(self.turns) == 1 else None
            episode.supports = None if supports is None else [list(map(int, ids)) for ids in supports[row]]
            check_episode(episode)

    def record_scores(self, calculate: Any, names: list[str], rows: list[dict[str, Any]], *args: Any) -> Tensor:
        """Call `calculate`, and put on the episodes the scores from which TRL will compute the advantages."""
        given = [plain({key: value for key, value in row.items() if key != "prompt"}) for row in rows]  # a copy
        scores: Tensor = calculate(rows, *args)
        if scores.isinf().any():
            raise Fault("_calculate_rewards returned a score that is not finite")
        own = scores[ranks.rank() * len(rows) :].tolist()
        for place, (episode, row) in enumerate(zip(self.episodes, own, strict=False)):
            episode.columns = given[place] if not place or given[place] != given[place - 1] else None
            episode.scores = {name: None if math.isnan(s) else s for name, s in zip(names, row, strict=True)}
        return scores


def guarded_scores(trainer: Any, calculate: Any, *args: Any) -> Tensor:
    """Call TRL's `calculate` with each grader's scores checked, its faults retried, and a lasting fault raised."""
    graders, faults = list(zip(trainer.reward_func_names, trainer.reward_funcs, strict=True)), list[VouchError]()
    with patched(trainer, reward_funcs=[_guard(name, grader, faults) for name, grader in graders]):
        scores: Tensor = calculate(*args)

    def check() -> None:
        if faults:
            raise faults[0]

    ranks.on_all_ranks(check)
    for (name, grader), column in zip(graders, scores.T, strict=True):
        if isinstance(grader, nn.Module) and not column.isfinite().all():
            raise Fault(f"reward model {name} returned a score that is not finite")
    return scores


def _guard(name: str, grader: Any, faults: list[VouchError]) -> Any:
    """A fault goes into `faults`, and is raised on every rank after TRL has gathered the placeholder scores."""

    def call(**keywords: Any) -> list[Score]:
        try:
            return guarded(name, grader)(**keywords)
        except VouchError as fault:
            faults.append(fault)
            return [0.0] * len(keywords["completions"])

    async def call_async(**keywords: Any) -> list[Score]:
        try:
            return await guarded_async(name, grader)(**keywords)
        except VouchError as fault:
            faults.append(fault)
            return [0.0] * len(keywords["completions"])

    return grader if isinstance(grader, nn.Module) else call_async if is_async_callable(grader) else call


def _mask_value(value: Any) -> Any:
    """A mask's entry as an int if it is one, so that 0.5 is refused and not rounded."""
    return int(value) if int(value) == value else float(value)
