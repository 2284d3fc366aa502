"""A whole vLLM engine on the CPU. It runs in a process of its own, and its workers in others."""

import json
from pathlib import Path

import torch
from fly_torch import _C
from vllm import LLM, SamplingParams
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import PlatformEnum

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Why is the sky blue? Because"]
# vLLM's path for MXFP6 on ROCm also runs on a CPU, but is not listed for one.
linear._POSSIBLE_MXFP6_KERNELS[PlatformEnum.CPU] = [linear.EmulationMxfp6LinearKernel]
# In 16 bits the two likeliest tokens can tie, and then the order of a sum decides between them.
for method in ("quark", "gptq"):
    get_quantization_config(method).get_supported_act_dtypes = lambda _: [torch.float32]


class Counting:
    """vLLM adds this to its workers' class."""

    def launch_count(self):
        return _C.launch_count()


def generate(folder, tokens, **options):
    """Leaves the results in the folder."""
    engine = LLM(
        folder,
        dtype="float32",
        max_model_len=64,
        max_num_batched_tokens=64,
        kv_cache_memory_bytes=1 << 27,
        gpu_memory_utilization=0.1,
        worker_extension_cls=f"{__name__}.Counting",
        **options,
    )
    before = engine.collective_rpc("launch_count")
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=2)
    answers = [each.outputs[0] for each in engine.generate(PROMPTS, greedy, use_tqdm=False)]
    after = engine.collective_rpc("launch_count")
    results = {
        "texts": [each.text for each in answers],
        "tokens": [[*each.token_ids] for each in answers],
        "logprobs": [
            [sorted(token.logprob for token in step.values())[-2:] for step in each.logprobs]
            for each in answers
        ],
        "launches": [last - first for first, last in zip(before, after, strict=True)],
    }
    Path(folder, "results.json").write_text(json.dumps(results))
