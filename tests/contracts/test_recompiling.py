"""A new number of tokens seldom needs a new kernel, in routing, quantizing and experts."""

from collections import Counter
from unittest import mock

import pytest
import torch
from conftest import needs_triton

import tilewright as tw
from tilewright.core.op import op_of
from tilewright.planning.targets import TARGETS


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def compile_layer(tokens, weights, target):
    x, ids = meta(tokens, 2048), meta(tokens, 8, dtype=torch.int32)
    op_of(tw.route, meta(tokens, 128, dtype=torch.float32), 8, target=target).compile()
    op_of(
        tw.quantize, torch.empty_like(x, device="cpu"), "fp8", block=(1, 128), target=target
    ).compile()
    op_of(tw.fused_moe, x, *weights, ids.float(), ids, target=target).compile()


@needs_triton
@pytest.mark.parametrize("format", [None, "int4"])
def test_any_number_of_tokens_needs_few_kernels(format):
    from tilewright.runtime.triton import compiler

    weights = [meta(128, 1536, 2048), meta(128, 2048, 768)]
    weights = [tw.quantize(w, format, block=(1, 128)) if format else w for w in weights]
    with (
        mock.patch.dict(compiler._compiled, clear=True),
        mock.patch.object(compiler, "_source_class"),
        mock.patch("triton.compile"),
    ):
        for tokens in [*range(1, 40), *range(40, 8193, 131)]:
            compile_layer(tokens, weights, TARGETS["a100"])
        counts = Counter(kernel.fn.__name__ for kernel, *_ in compiler._compiled)
    assert counts.pop("tilewright_portable_gemm") <= 16
    assert len(counts) == 5 and max(counts.values()) <= 3
