"""Patched models under `torch.compile`."""

import pytest
import torch
from tiny_models import DEVICE, assert_near, in_float64, prompts, tiny
from torch._dynamo.testing import AotEagerAndRecordGraphs

import tilewright as tw


@pytest.mark.parametrize(
    "family, options, products",
    [
        ("llama", {"weights": "int4", "merge": True}, 8),
        ("gpt2", {"weights": "int8"}, 5),
        ("mixtral", {}, 6),
        ("gpt_oss", {"weights": "mxfp4"}, 6),
    ],
)
@torch.no_grad()
@pytest.mark.one_in(2)
def test_a_whole_model_is_one_graph_of_our_operations(reference_only, family, options, products):
    torch.compiler.reset()
    stock, ours = (tiny(family, DEVICE, num_hidden_layers=1) for _ in range(2))
    (ids, mask), backend = prompts(DEVICE), AotEagerAndRecordGraphs()
    compiled = torch.compile(tw.patch(ours, **options), fullgraph=True, backend=backend)
    got, expected = (
        model(ids, attention_mask=mask).logits[mask.bool()]
        for model in (compiled, in_float64(stock, ours))
    )
    assert_near(got.double(), expected)
    called = [str(node.target) for node in backend.fw_graphs[0].graph.nodes]
    assert called.count("tilewright.gemm.default") == products
    assert ("tilewright.fused_moe.default" in called) == hasattr(ours.config, "num_local_experts")
