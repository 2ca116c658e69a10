"""Settings that make vLLM's CPU build behave as its GPU build does towards TRL. As a script, it is vLLM's server."""

import math
import runpy
from types import SimpleNamespace

from safetensors.torch import load_file
from vllm import _custom_ops
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import utils

# With AVX-512 the build packs each weight once, when it loads it, and so could not be sent new ones.
_custom_ops._supports_onednn = False
utils.check_cpu_sgl_kernel = lambda *_: False


def _with_a_small_cache(self, make=EngineArgs.__post_init__):
    """The build's own setting is in GiB, and an engine's cache is never freed."""
    self.kv_cache_memory_bytes = 2**25
    make(self)


EngineArgs.__post_init__ = _with_a_small_cache


def with_masks(engine):
    """A stand-in for the class `engine` that returns sampling masks, which only vLLM's GPU runner does.

    The masks are real: they are the candidates with a finite log-probability. So is the refusal of greedy requests.
    """

    class Masking(engine):
        def __init__(self, return_sampling_mask=False, **options):
            super().__init__(**options)
            self.llm_engine.model_config.return_sampling_mask = return_sampling_mask

        def generate(self, prompts, sampling_params, **options):
            if not self.llm_engine.model_config.return_sampling_mask:
                return super().generate(prompts, sampling_params, **options)
            for params in sampling_params:
                params.logprobs = self.llm_engine.model_config.max_logprobs = 100
            requests = super().generate(prompts, sampling_params, **options)
            for output in (output for request in requests for output in request.outputs):
                tops = list(output.logprobs)
                masks = [[token for token, one in top.items() if math.isfinite(one.logprob)] for top in tops]
                output.sampling_mask = SimpleNamespace(token_ids=masks)
                output.logprobs = [{token: top[token]} for token, top in zip(output.token_ids, tops, strict=True)]
            return requests

    return Masking


class Loading:
    """Gives a server's worker a way to take new weights from a file."""

    def load_file(self, path):
        self.model_runner.model.load_weights(load_file(path).items())


if __name__ == "__main__":
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")
