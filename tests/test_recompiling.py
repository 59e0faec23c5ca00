"""A new number of tokens seldom needs a new kernel, in routing, quantizing and experts."""

from collections import Counter
from unittest import mock

import pytest
import torch
from conftest import needs_triton

import tilewright as tw
from tilewright.ops.gemm.launch.launcher import kernel_for
from tilewright.ops.moe import api as experts
from tilewright.ops.moe.checks import Tensors, request_of
from tilewright.ops.moe.op import Prepared
from tilewright.ops.route.plan import Routing
from tilewright.planning.matrix import Matrix
from tilewright.planning.targets import TARGETS


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def compile_layer(tokens, weights, target):
    from tilewright.ops.moe.launch import Router
    from tilewright.ops.quantize.launch import job_of, program_for

    x, ids = meta(tokens, 2048), meta(tokens, 8, dtype=torch.int32)
    logits = Matrix(torch.float32, 0, 128, 1)
    Router(logits, None, tokens, Routing(128, 8, False, True, 1, 1), target, x.device)
    parts = tw.quantize(x, "fp8", block=(1, 128)).parts
    program_for(job_of(x.view(1, -1, 128), parts, None), None, target, None)
    tensors, recipe, _ = experts._recipe(Tensors(x, *weights, ids.float(), ids), experts.Options())
    call = Prepared(request_of(tensors, recipe, (None, None)), target)
    for name in ("counter", "sorter") * call.sorts + ("combiner",):
        getattr(call.mover, name)
    for launch, _ in call.chosen:
        kernel_for(launch, None)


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
