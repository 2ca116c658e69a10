"""vLLM as a sampler. TRL sends it the weights and shares its work among ranks; this gives each request its own seed."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

from vouchrl.core.errors import InputError
from vouchrl.train import ranks
from vouchrl.train.samplers.protocol import Request, Sample, Sampler
from vouchrl.train.trl.internals import patched

_CONNECTIONS = 256
_CANDIDATES = 64  # an engine that returns sampling masks refuses to draw from the whole vocabulary


class Engine:
    """What a trainer's vLLM can do. Every rank has to make it, since only the first can ask a server.

    Attributes:
        context: the most tokens that a request and its sample may have together.
        version: that of the vLLM which is installed here.
        is_processed: whether its log-probabilities are those after the temperature and the cuts.
    """

    def __init__(self, generation: Any) -> None:
        def ask() -> dict[str, Any]:
            return dict(generation.vllm_client.get_server_info()["model_config"])

        self.generation, self.is_server = generation, generation.mode == "server"
        config = ranks.on_main_rank(ask) if self.is_server else vars(generation.llm.llm_engine.model_config)
        self.context, self.is_processed = int(config["max_model_len"]), config["logprobs_mode"] == "processed_logprobs"
        self.version = import_module("vllm").__version__
        self._needs_top_k = bool(config.get("return_sampling_mask"))

    @property
    def has_masks(self) -> bool:
        """Whether it returns the candidates that each token was drawn from."""
        return bool(self.generation.return_sampling_mask)

    @property
    def most_tokens(self) -> Any:
        return self.generation.generation_kwargs.get("max_tokens", self.generation.max_completion_length)

    def greedy(self) -> dict[str, Any]:
        """An engine that returns masks refuses a temperature of 0."""
        return {"temperature": 1.0, "top_k": 1} if self._needs_top_k else {"temperature": 0.0}

    def neutral(self) -> dict[str, Any]:
        """The settings under which its log-probabilities are the model's own, within any mask."""
        vocabulary = self.generation.model.config.get_text_config().vocab_size
        top_k = (_CANDIDATES if self.has_masks else vocabulary) if self._needs_top_k else 0
        return {"temperature": 1.0, "top_k": top_k, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class VllmSampler(Sampler):
    """`settings` are vLLM's sampling parameters, and take the place of the trainer's. With `alone`, no others apply."""

    is_collective = True

    def __init__(self, trainer: Any, settings: dict[str, Any], alone: bool = False) -> None:
        self._trainer, self._engine, self._settings, self._alone = trainer, trainer.engine, settings, alone

    def sample(self, requests: Sequence[Request], images: Any = None) -> list[Sample]:
        trainer, generation, context = self._trainer, self._engine.generation, self._engine.context
        if trainer.state.global_step != trainer._last_loaded_step:
            generation.sync_weights()
            trainer._last_loaded_step = trainer.state.global_step
        # A server gets the requests of all ranks, and each rank of a tensor-parallel group those of the whole group.
        # Engines of their own share nothing, and in TRL's tool loop their ranks take different numbers of turns.
        size = ranks.size() if self._engine.is_server else generation.tensor_parallel_size
        every = [[(len(request.context), request.seed, request.limit) for request in requests]]
        every = ranks.all_gather(every[0]) if size > 1 else every
        if (longest := max((length for own in every for length, _, _ in own), default=0)) >= context:
            raise InputError(f"a prompt of {longest} tokens leaves no room to reply in vLLM's context of {context}")
        group = [request for own in every[ranks.rank() // size * size % len(every) :][:size] for request in own]
        kept = {} if self._alone else generation.generation_kwargs
        own = [
            {"seed": seed, "max_tokens": most, "min_tokens": min(kept.get("min_tokens", 0), most)}
            for length, seed, limit in group
            for most in [min(limit, context - length)]
        ]
        regex = None if self._alone else generation.structured_outputs_regex
        changes = patched(generation, generation_kwargs=kept | self._settings, structured_outputs_regex=regex)
        with changes, self._each_with(own):
            _, tokens, logprobs, _, masks = generation.generate([r.context for r in requests], images, 1)
        rows = zip(tokens, logprobs or [], masks or [[]] * len(tokens), strict=True)
        return [
            Sample(list(ids), as_floats([top[0] for top in values]), supports=list(map(list, mask)))
            for ids, values, mask in rows
        ]

    @contextlib.contextmanager
    def _each_with(self, own: list[dict[str, int]]) -> Iterator[None]:
        """TRL hands the engine one set of parameters for all prompts. Within the block, each prompt gets its `own`."""
        generation = self._engine.generation
        if (engine := getattr(generation, "vllm_client" if self._engine.is_server else "llm", None)) is None:
            yield
            return
        generate = engine.generate

        def colocated(prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
            copies = [sampling_params.clone() for _ in own]
            for copy, values in zip(copies, own, strict=True):
                for name, value in values.items():
                    setattr(copy, name, value)
            return generate(prompts, sampling_params=copies, **options)

        def served(prompts: list[Any], features: Any, generation_kwargs: dict[str, Any], **options: Any) -> Any:
            def send(row: int) -> Any:
                images, settings = features and [features[row]], generation_kwargs | own[row]
                return generate(prompts=[prompts[row]], features=images, generation_kwargs=settings, **options)

            with ThreadPoolExecutor(_CONNECTIONS) as pool:
                outputs = list(pool.map(send, range(len(prompts))))
            names = outputs[0] if outputs else ("prompt_ids", "completion_ids", "logprobs")
            return {name: [output[name][0] for output in outputs] for name in names}

        with patched(engine, generate=served if self._engine.is_server else colocated):
            yield


def as_floats(logprobs: Sequence[Any]) -> list[float]:
    """vLLM gives None for a token that it could not score."""
    return [math.nan if value is None else float(value) for value in logprobs]
