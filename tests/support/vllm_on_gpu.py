"""Serves a folder with the whole of vLLM. Each engine runs in a process of its own."""

import os

import torch
from torch.profiler import ProfilerActivity, profile

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",  # It would compile for minutes.
}
OPTIONS = {"skip_tokenizer_init": True, "dtype": "bfloat16", "enable_prefix_caching": False}
OPTIONS |= {"max_model_len": 256, "max_num_batched_tokens": 256, "max_num_seqs": 4}
OPTIONS |= {"kv_cache_memory_bytes": 2**27, "gpu_memory_utilization": 0.02}
OPTIONS |= {"kernel_config": {"enable_jit_warmup": False}}


def log_probs(llm, ids, adapter):
    """Of each token of the prompt after its first. Then the tokens that follow, with their own."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    how = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "detokenize": False}
    sampling = SamplingParams(prompt_logprobs=0, logprobs=0, **how)
    lora = adapter and LoRARequest("adapter", 1, str(adapter))
    (result,) = llm.generate({"prompt_token_ids": ids}, sampling, lora_request=lora)
    tokens = ids + list(result.outputs[0].token_ids)
    found = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return tokens, [each[token].logprob for each, token in zip(found, tokens[1:], strict=True)]


def verdicts(model):
    return {tuple(layer.tilewright) for layer in model.modules() if hasattr(layer, "tilewright")}


def serve(folder, ids, options, adapter=None, reloaded=None):
    os.environ.update(ENVIRONMENT)
    from vllm import LLM, SamplingParams

    from tilewright.runtime.triton import compiler

    llm = LLM(str(folder), **OPTIONS | options)
    ready, result = len(compiler._compiled), {}
    (result["verdicts"],) = llm.apply_model(verdicts)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        result["first"] = log_probs(llm, ids, adapter)
    result["kernels"] = {event.name for event in trace.events()}
    sampling = SamplingParams(max_tokens=2, detokenize=False)
    for length in range(3, 250, 13):
        llm.generate(
            [{"prompt_token_ids": [5] * length}] * (1 + length % 3), sampling, use_tqdm=False
        )
    result["late kernels"] = len(compiler._compiled) - ready
    if reloaded:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(reloaded)})
        result["reloaded"] = log_probs(llm, ids, adapter)
    torch.cuda.synchronize()
    return result
