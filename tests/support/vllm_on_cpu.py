"""The real vLLM, told that it has an H100, with its tensors on the CPU and our reference kernels.

It builds, loads, shards and compiles a model as it would there.
This runs in a process of its own, which has some library by the driver's name on its path.
"""

import gc
import os
import sys
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

sys.setdlopenflags(os.RTLD_LAZY)  # Nothing here calls the driver.
import vllm._C_stable_libtorch  # noqa: E402

sys.modules["humming"] = None  # It would.
import vllm.platforms  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class H100(NonNvmlCudaPlatform):
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"
    get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda *_, **__: "NVIDIA H100")
    get_device_total_memory = classmethod(lambda *_, **__: 80 << 30)
    num_compute_units = classmethod(lambda *_, **__: 132)
    device_count = classmethod(lambda *_: 8)
    is_pin_memory_available = support_deep_gemm = classmethod(lambda *_: False)
    get_device_communicator_cls = classmethod(
        lambda _: (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )
    )


vllm.platforms.current_platform = H100()

from vllm import EngineArgs, distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import Attention, MLAAttention, mla_attention  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata  # noqa: E402
from vllm.v1.attention.backends.mla import flashattn_mla  # noqa: E402

from tilewright.vllm import fusion, latent, plugin, rotation, warmup  # noqa: E402

PAGES, PAGE = 8, 4


def to_fp8(out, x, scale, *_):
    """vLLM calls it as it loads."""
    out.copy_((x.float() / scale).clamp(-448, 448))


torch.library.impl("_C::static_scaled_fp8_quant", "CPU", to_fp8)


@torch.library.impl("_C::dynamic_per_token_scaled_fp8_quant", "CPU")
def rows_to_fp8(out, x, scales, *_):
    to_fp8(out, x, scales.copy_(x.float().abs().amax(1, True) / 448))


@contextmanager
def started(config, rank, meeting):
    size = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(size, rank, f"file://{meeting}", rank, "gloo")
        distributed.initialize_model_parallel(size)
        try:
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()
            torch._dynamo.reset()


def latent_metadata(layer, tokens, longest, starts, most_keys, lengths, table, slots):
    """A first prompt expands its keys, and all else reads the compressed cache."""
    given = (len(lengths), longest, most_keys, tokens, starts, slots)
    if tokens > most_keys or longest < most_keys:
        step = flashattn_mla.FlashAttnMLADecodeMetadata(table, lengths, None, starts, longest, 0)
        return flashattn_mla.FlashAttnMLAMetadata(*given, len(lengths), tokens, 0, decode=step)
    step = mla_attention.MLACommonPrefillMetadata(table, starts, longest)
    step.prefill_backend = layer.prefill_backend.clone()
    step.prefill_backend.prepare_metadata(step)
    return flashattn_mla.FlashAttnMLAMetadata(*given, 0, 0, 1, prefill=step)


def step(model, config, ids, sizes):
    """`sizes` are each sequence's new tokens, and its length with them. Its pages run backwards."""
    layers = config.compilation_config.static_forward_context
    new, lengths = torch.tensor(sizes, dtype=torch.int32).T
    positions = torch.cat([torch.arange(length - count, length) for count, length in sizes])
    table = torch.arange(PAGES, dtype=torch.int32).flip(0).view(2, -1)[: len(sizes)]
    owners = torch.repeat_interleave(new.long())
    slots = table[owners, positions // PAGE] * PAGE + positions % PAGE
    starts = torch.nn.functional.pad(new.cumsum(0), (1, 0)).int()
    given = (len(ids), int(new.max()), starts, int(lengths.max()), lengths, table, slots)
    metadata, mappings = dict.fromkeys(layers, FlashAttentionMetadata(*given)), {}
    for name, layer in layers.items():
        mappings[name] = slots
        if isinstance(layer, MLAAttention):
            metadata[name] = latent_metadata(layer, *given)
    with set_forward_context(metadata, config, num_tokens=len(ids), slot_mapping=mappings):
        return model.compute_logits(model(ids, positions))


@torch.inference_mode()
def logits_of(model, config, ids):
    """Of a prompt, then of its next chunk beside another prompt, and then of one token."""
    cut, end = len(ids) // 2, len(ids) - 1
    first = step(model, config, ids[:cut], [(cut, cut)])
    mixed = step(model, config, torch.cat([ids[cut:end], ids[:2]]), [(end - cut, end), (2, 2)])
    last = step(model, config, ids[[end, 2]], [(1, end + 1), (1, 3)])
    return torch.cat([first, mixed[:-2], last[:1]])


def blank_cache(layer):
    if isinstance(layer, MLAAttention):
        return torch.full((PAGES, PAGE, layer.head_size), torch.nan, dtype=layer.act_dtype)
    shape = (PAGES, layer.num_kv_heads, PAGE, 2 * layer.head_size)
    if layer.kv_cache_dtype == "fp8":
        layer._k_scale.fill_(0.25), layer._v_scale.fill_(0.125)
        return torch.full(shape, 255, dtype=torch.uint8)
    return torch.full(shape, torch.nan, dtype=layer.dtype)


def storages():
    """The size of every storage that a tensor of this process holds, by its address."""
    gc.collect()
    kinds = (torch.Tensor, torch.nn.Parameter)
    tensors = [x for x in gc.get_objects() if type(x) in kinds or issubclass(type(x), kinds[1])]
    return {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.is_cpu
    }


def serve(folder, ids, options=None, compiled=False, rank=0, reloaded=None):
    """What the plugin says of the model, and its logits: after those, the `reloaded` folder's."""
    compilation = {"cudagraph_mode": "NONE", "custom_ops": ["none"], "mode": 3 if compiled else 0}
    arguments = {
        "skip_tokenizer_init": True,
        "compilation_config": compilation,
        "dtype": "bfloat16",
        "attention_backend": "FLASH_ATTN",
    }
    arguments |= {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 256} | (
        options or {}
    )
    config, graphs = EngineArgs(str(folder), **arguments).create_engine_config(), []
    ours, loader, fuse = (
        plugin.Plugin(config),
        get_model_loader(config.load_config),
        fusion.Fusion.__call__,
    )

    def spy(self, graph):
        fuse(self, graph)
        graphs.append(Counter(map(described, graph.nodes)))

    with started(config, rank, folder / "ranks"), mock.patch.object(fusion.Fusion, "__call__", spy):
        warmup.begin()
        before = storages() if reloaded else {}
        with ours.loading():
            model = loader.load_model(config, config.model_config)
        result = {"line": ours.finish([model]), "graphs": graphs}
        for layer in model.modules():
            layer.use_fused_embedding = False
            if isinstance(layer, (Attention, MLAAttention)):
                layer.kv_cache = blank_cache(layer)
                before[layer.kv_cache.data_ptr()] = 0
        result["logits"] = logits_of(model, config, ids)
        with mock.patch.object(warmup, "AT_LEAST", 1):
            ours.rehearse()
        result["shorter"] = logits_of(model, config, ids[:5])
        if reloaded:
            others = {*before, *(t.data_ptr() for t in model.buffers())}
            result["bytes"] = sum(size for at, size in storages().items() if at not in others)
            config.model_config.model = str(reloaded)
            places = [t.data_ptr() for t in model.parameters()]
            loader.reload_model(config, config.model_config, model)
            assert places == [t.data_ptr() for t in model.parameters()]  # as CUDA graphs need
            result["reloaded"] = logits_of(model, config, ids)
    return result


def described(node):
    name = str(getattr(node.target, "__name__", node.op)).removesuffix(".default")
    if node.target in (fusion.LINEAR, fusion.LINEAR_TO_FP8, fusion.NORM, rotation.ROPE):
        given = fusion.arguments(node)
        return " ".join(
            [
                name,
                *(
                    x
                    for x in ("gate", "residual", "addend", "fp8_block", "q_weight")
                    if given.get(x)
                ),
            ]
        )
    return name


def chunk_after_context(q, k, v, new):
    """Two sequences' last `new` queries, as vLLM attends and merges them for latent attention."""
    prompts, past = object.__new__(latent.Prompts), k.shape[1] - new
    starts, key_starts = (torch.arange(3, dtype=torch.int32) * size for size in (new, past))
    prompts.scale = q.shape[-1] ** -0.5
    prompts.prepare_metadata(chunk := SimpleNamespace(query_start_loc=starts, max_query_len=new))
    chunk.cu_seq_lens, chunk.max_seq_len = key_starts, past
    q, *last = (t[:, past:].flatten(0, 1) for t in (q, k, v))
    first = (t[:, :past].flatten(0, 1) for t in (k, v))
    outs, lses = zip(
        prompts.run_prefill_new_tokens(q, *last, True),
        prompts.run_prefill_context_chunk(chunk, q, *first),
        strict=True,
    )
    return (torch.stack(outs) * torch.stack(lses).softmax(0).mT[..., None]).sum(0)


def doubts_under(release):
    with mock.patch.object(vllm, "__version__", release):
        return plugin._doubts()
