"""The decoder and its generation loop, beside transformers' own models in float64."""

import copy

import pytest
import torch
from conftest import needs_gpu, needs_triton
from tiny_models import DEVICE, assert_near, in_float64, prompts, tiny

import tilewright as tw
from tilewright.models.decoder import Decoder
from tilewright.models.generation import Generator
from tilewright.ops.gemm.op import Gemm

KNOWN = ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"]
STEPS = 3  # on a GPU: one eager, one captured, one only replayed


def decoded(model, ids, mask):
    """The logits after the prompts, and after each of their last tokens as a step."""
    decoder = Decoder(model, *ids.shape)
    decoder.caches.fill_(torch.nan)
    logits = [decoder.start(ids[:, :-STEPS], mask[:, :-STEPS])]
    logits += [decoder.step(column).clone() for column in ids[:, -STEPS:].T]
    return torch.stack(logits, 1)


@torch.no_grad()
def alone(model, ids, mask):
    rows = [row[real.bool()][None] for row, real in zip(ids, mask, strict=True)]
    return torch.cat([model(row).logits[:, -STEPS - 1 :] for row in rows])


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("family", KNOWN)
def test_each_family_has_its_stock_logits(reference_only, ran, family, merge):
    stock, inputs = tiny(family), prompts(lengths=(5, 10))
    logits = decoded(tw.patch(copy.deepcopy(stock), merge=merge), *inputs)
    assert_near(logits, alone(in_float64(stock), *inputs))
    if family == "llama":
        assert len(ran) == (1 + STEPS) * (2 * (4 if merge else 7) + 1)


@pytest.mark.parametrize(
    "weights, activations, bound", [("int4", None, 1e-5), ("int8", "int8", 2**-4)]
)
def test_quantized_weights_give_the_logits_of_their_values(
    reference_only, weights, activations, bound
):
    stock, inputs = tiny("qwen3_moe"), prompts(lengths=(5, 10))
    ours = tw.patch(copy.deepcopy(stock), weights=weights, activations=activations, merge=True)
    logits, expected = decoded(ours, *inputs), alone(in_float64(stock, ours), *inputs)
    assert_near(logits, expected, bound)
    assert ((logits - expected).norm() > 1e-3 * expected.norm()) == bool(activations)


@pytest.mark.parametrize("block, launches", [((128, 128), 1), ((1, -1), 2)])
def test_norms_and_gates_quantize_for_products(reference_only, monkeypatch, block, launches):
    """That leaves attention's result, and with a scale for a whole row, the gate's."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128}
    options = {"weights": "fp8", "activations": "fp8", "block": block, "merge": True}
    model, (ids, mask) = tw.patch(tiny("llama", **sizes), **options), prompts(lengths=(5, 10))
    decoder, plain, evaluate = Decoder(model, 2, 12), [], Gemm.reference
    tokens = decoder.start(ids, mask).argmax(-1)

    def noting(self, *arguments):
        plain.append(self.quantize is not None)
        return evaluate(self, *arguments)

    monkeypatch.setattr(Gemm, "reference", noting)
    decoder.step(tokens)
    assert len(plain) == 2 * 4 + 1 and sum(plain) == 2 * launches


@needs_triton
@pytest.mark.parametrize("lengths", [(5, 10), (6,)])  # One token's experts are added by the norm.
@pytest.mark.one_in(2)
def test_the_kernels_are_as_close_to_float64_as_the_stock_model(ran, lengths):
    # Each token takes every expert, so that no rounding changes a choice.
    stock = tiny("qwen3_moe", DEVICE, torch.float16, num_experts=2)
    inputs = prompts(DEVICE, lengths)
    logits = decoded(tw.patch(copy.deepcopy(stock), merge=True), *inputs)
    assert ran and "reference" not in ran
    truth = alone(in_float64(stock), *inputs)
    assert (logits - truth).norm() < 1.5 * (alone(stock, *inputs) - truth).norm()


@needs_gpu
def test_a_step_is_one_graph_of_our_kernels_that_never_waits():
    model = tw.patch(tiny("qwen3_moe", "cuda", torch.float16, num_experts=2), merge=True)
    ids, mask = prompts("cuda", (2, 7))
    decoder = Decoder(model, 2, 10)
    tokens = decoder.start(ids, mask).argmax(-1)
    decoder.step(tokens)
    decoder.step(tokens)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            decoder.step(tokens)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    names = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert sum(name == "tilewright_norm" for name in names) == 7
    # The tokens' copy, the embedding and the lengths; some releases reset two random states.
    assert sum(not name.startswith("tilewright_") for name in names) <= 5, names


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": False, "repetition_penalty": 1.5},
        {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.9},
    ],
)
def test_generation_gives_the_stock_tokens(reference_only, family, options):
    stock, (ids, mask) = tiny(family), prompts()
    run = Generator(tw.patch(copy.deepcopy(stock), merge=True), 2, 15)
    assert (run.decoder is None) == (family == "gpt2")
    torch.manual_seed(3)
    expected = stock.generate(ids, attention_mask=mask, max_new_tokens=8, **options)[:, 7:]
    for _ in range(2):
        torch.manual_seed(3)
        assert torch.equal(run(ids, mask, max_new_tokens=8, **options), expected)


def test_each_sequence_stops_at_its_own_end_and_is_streamed(reference_only):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    model = tw.patch(tiny("qwen3_moe", DEVICE, torch.float16, num_experts=2), merge=True)
    inputs, streamer, run = prompts(DEVICE, (2, 7)), Streamer(), Generator(model, 2, 15)
    first, second = run(*inputs, max_new_tokens=8).tolist()
    ends = [first[1], second[4]]
    counts = [1 + min(i for i, token in enumerate(row) if token in ends) for row in (first, second)]
    tokens = run(*inputs, streamer, max_new_tokens=8, eos_token_id=ends)
    assert counts[0] != counts[1] and tokens.shape[1] == max(counts)
    for row, free, count in zip(tokens.tolist(), (first, second), counts, strict=True):
        assert row[:count] == free[:count] and not any(row[count:])
    assert torch.equal(torch.stack(streamer[1:-1], 1), tokens.cpu()) and streamer[-1] is None


def adapted(model):
    mlp = model.model.layers[1].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj)


@pytest.mark.parametrize(
    "changes, change, reason",
    [
        ({"hidden_act": "gelu"}, id, "not silu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, id, "'dynamic'"),
        ({}, adapted, r"layers\.1\.mlp\.up_proj is a Sequential"),
    ],
)
def test_what_the_decoder_would_get_wrong_is_refused(changes, change, reason):
    change(model := tw.patch(tiny("llama", **changes)))
    with pytest.raises(ValueError, match=reason):
        Decoder(model, 1, 8)


def test_nothing_is_written_past_the_capacity(reference_only):
    decoder, (ids, mask) = Decoder(tw.patch(tiny("llama")), 2, 7), prompts()
    with pytest.raises(ValueError, match=r"prompts of \[14, 14\] tokens: want 2 of 1 to 7"):
        decoder.start(ids.repeat(1, 2))
    decoder.start(ids, mask)
    with pytest.raises(ValueError, match="has 7 tokens: want a larger capacity"):
        decoder.step(ids[:, 0])
