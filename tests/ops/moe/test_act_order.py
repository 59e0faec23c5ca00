"""Experts that each have their own column orders run as three grouped products."""

import copy
import io

import pytest
import torch
from conftest import needs_gpu
from folders import GPTQ, IDS, write_quantized
from tiny_models import assert_near

import tilewright as tw
from tilewright.models.decoder import Decoder
from tilewright.ops.moe import act_order


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("act_order")
    return folder, write_quantized(folder, GPTQ | {"desc_act": True}, "mixtral")


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed(kernels, tokens, dtype=torch.float32):
    """The first token's first expert is another rank's."""
    ids = kernels.normal(tokens, 4, dtype=torch.float32).argsort(1)[:, :2]
    ids[0, 0] = -1
    return kernels.normal(tokens, 64, dtype=dtype), ids, kernels.normal(tokens, 2, dtype=dtype)


def truth(stock, x, ids, weights):
    layer = copy.deepcopy(experts_of(stock)).double()
    layer.config._experts_implementation = "eager"
    x, ids, weights = x.cpu().double(), ids.cpu(), weights.cpu().double()
    return layer(x, ids.clamp(min=0), weights * (ids >= 0))


@torch.no_grad()
@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("activations, bound", [(None, 1e-5), ("int8", 0.03)])
def test_three_products_serve_all_experts(portable, checkpoint, tokens, activations, bound):
    layer = experts_of(tw.load(checkpoint[0], device=portable.device, activations=activations))
    inputs = routed(portable, tokens)
    assert_near(layer(*inputs).cpu(), truth(checkpoint[1], *inputs), bound)
    assert portable.name == "reference" or len(portable.ran) == 3


@torch.no_grad()
def test_many_tokens_take_turns(kernels, checkpoint, monkeypatch):
    monkeypatch.setattr(act_order, "MOST_GATHERED", 96 * 2)
    inputs = routed(kernels, 2)
    got = experts_of(tw.load(checkpoint[0], device=kernels.device))(*inputs)
    assert_near(got.cpu(), truth(checkpoint[1], *inputs))
    assert len(kernels.ran) == 6


@torch.no_grad()
def test_the_stacks_follow_what_happens_to_the_layers(kernels, checkpoint, tmp_path):
    inputs = routed(kernels, 1)
    layer = experts_of(tw.load(checkpoint[0], device=kernels.device))
    torch.save(layer, file := io.BytesIO())
    copies = [copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    state = {name: t.clone() for name, t in layer.state_dict().items()}
    for name in [name for name in state if name.startswith("each.0.")]:
        for e in range(1, 4):
            state[name.replace("each.0.", f"each.{e}.")] = state[name]
    layer.load_state_dict(state)
    x, ids, weights = inputs
    assert_near(layer(*inputs).cpu(), truth(checkpoint[1], x, ids.clamp(max=0), weights))
    for one in copies:
        assert_near(one(*inputs).cpu(), truth(checkpoint[1], *inputs))
    assert len(kernels.ran) == 9
    layer.each[int(ids[0, 1])][2].register_forward_hook(lambda _, __, y: y * 0)
    assert not layer(*inputs).any()


@needs_gpu
@torch.no_grad()
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_holds_them_in_half_precision(kernels, checkpoint, tokens):
    layer = experts_of(tw.load(checkpoint[0], dtype=torch.float16))
    inputs, graph = routed(kernels, tokens, torch.float16), torch.cuda.CUDAGraph()
    layer(*inputs)
    with torch.cuda.graph(graph):
        result = layer(*inputs)
    for old, new in zip(inputs, routed(kernels, tokens, torch.float16), strict=True):
        old.copy_(new)
    graph.replay()
    assert_near(result.cpu(), truth(checkpoint[1], *inputs), 2**-8)


@torch.no_grad()
def test_the_decoder_runs_them(checkpoint, reference_only):
    model, expected = tw.load(checkpoint[0]), checkpoint[1](IDS).logits
    decoder, ids = Decoder(model, 1, 16), IDS.to(model.device)
    decoder.start(ids[:, :-3])
    for place in range(-3, 0):
        assert_near(decoder.step(ids[:, place]).cpu(), expected[:, place])
