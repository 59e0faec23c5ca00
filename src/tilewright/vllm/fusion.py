"""A pass over vLLM's compiled graphs, which fuses what lies between the products.

A gate and a residual move into the product before them. Norms and the rotation become ours, which
let the next kernel start early. The pass runs after vLLM's own fusions, so a norm that has joined
an all-reduce stays there.
"""

from operator import getitem
from pathlib import Path
from typing import Any

from torch.fx import Graph, Node
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode, VllmConfig

from tilewright.ops.norm.api import MAX_WIDTH
from tilewright.vllm import rotation
from tilewright.vllm.graphs import (
    RMS_NORM,
    arguments,
    as_rows,
    aten,
    call,
    is_rows,
    replace,
    sole_source,
    value,
)
from tilewright.vllm.ops import GATE, LINEAR, LINEAR_TO_FP8, NORM, input_block

ADD_RMS_NORM = ir.ops.fused_add_rms_norm.torch_op
PASS_KEY = "post_grad_custom_post_pass"


def _fused(result: Node, **extras: Any) -> Node | None:
    """The product that makes `result`, with `extras` in its epilogue, if there is one with room."""
    source = sole_source(result)
    if source is None or source.target is not LINEAR:
        return None
    given = arguments(source)
    if given["residual"] or ("gate" in extras and given["gate"]):
        return None
    extras = {name: as_rows(x) if isinstance(x, Node) else x for name, x in extras.items()}
    return call(result.graph, LINEAR, *(given | extras).values())


def _fused_sum(first: Any, second: Any) -> Node | None:
    if not (is_rows(first) and is_rows(second)) or first is second:
        return None
    if (
        str(value(first).shape) != str(value(second).shape)
        or value(first).dtype != value(second).dtype
    ):
        return None
    return _fused(second, residual=first) or _fused(first, residual=second)


def _size_from_input(node: Node) -> None:
    """A product whose result is also asked for its size would stay, beside the fused one."""
    for given in node.graph.find_nodes(op="placeholder"):
        for dim, size in enumerate(getattr(given.meta.get("val"), "shape", ())):
            if str(size) == str(value(node)):
                node.args = (given, dim)
                return


def _fuse_gate(node: Node) -> None:
    x, activation = arguments(node).values()
    if is_rows(x) and (fused := _fused(x, gate=activation)):
        replace(node, fused)


def _fuse_residual(node: Node) -> None:
    if not node.kwargs and (fused := _fused_sum(*node.args)):
        replace(node, fused)


def _take_norm(node: Node) -> None:
    graph, given = node.graph, arguments(node)
    x, addend, weight = given["x"], given.get("x_residual"), given["weight"]
    # A weight that the graph works out would need a launch of its own.
    if given["variance_size"] or weight is None or weight.op != "placeholder":
        return
    if not all(map(is_rows, filter(None, (x, addend)))) or value(x).shape[-1] > MAX_WIDTH:
        return
    if value(weight).shape != value(x).shape[-1:] or value(addend or x).dtype != value(x).dtype:
        return
    total = addend and _fused_sum(addend, x)
    inputs = (total, None) if total else (as_rows(x), addend and as_rows(addend))
    made = call(graph, NORM, *inputs, weight, given["epsilon"], None, None)
    normed = call(graph, getitem, made, 0)
    if not addend:
        return replace(node, normed)
    results = (normed, total or call(graph, getitem, made, 2))
    for user in list(node.users):
        replace(user, results[user.args[1]])  # type: ignore[index]


def _quantize_before(node: Node) -> None:
    """A product's input comes as codes from the norm or the product that makes it.

    No product could find a scale for its whole rows, which lie in many tiles.
    """
    graph, given = node.graph, arguments(node)
    source: Any = given["fp8_input"] and sole_source(given["x"])
    if not source:
        return
    static = given["static_scale"]
    block = list(input_block(given["block"], static))
    if source.target is getitem and source.args[0].target is NORM and source.args[1] == 0:
        made, target, inputs = source.args[0], NORM, source.args[0].args[:4]
    elif source.target is LINEAR and not arguments(source)["residual"] and block != [1, -1]:
        made, target, inputs = source, LINEAR_TO_FP8, tuple(arguments(source).values())
    else:
        return
    if static and static.op != "placeholder":  # Its view must come first.
        made.prepend(static)
    with graph.inserting_before(made):
        quantizing = call(graph, target, *inputs, block, static)
        codes, scales = (call(graph, getitem, quantizing, i) for i in range(2))
    if target is NORM:
        made.replace_all_uses_with(quantizing)
    node.args = (codes, None if static else scales, *node.args[2:])


RULES = (
    (aten.sym_size.int, _size_from_input),
    (rotation.ROTARY, rotation.take_rotary_op),
    (GATE, _fuse_gate),
    (aten.add.Tensor, _fuse_residual),
    (ADD_RMS_NORM, _take_norm),
    (RMS_NORM, _take_norm),
    (LINEAR, _quantize_before),
)


class Fusion(InductorPass):
    def __init__(self, before: Any = None) -> None:
        """`before` is a pass of the user's own."""
        self.before = before
        sources = sorted(Path(__file__).parents[1].rglob("*.py"))
        self.digest = self.hash_source(*(source.read_text("utf-8") for source in sources))

    def uuid(self) -> str:
        return self.digest + (self.before.uuid() if self.before else "")

    def __call__(self, graph: Graph) -> None:
        if self.before:
            self.before(graph)
        if not graph.find_nodes(op="call_function", target=LINEAR):
            return
        rotation.take_spelled_out(graph)
        for target, rule in RULES:
            for node in graph.find_nodes(op="call_function", target=target):
                with graph.inserting_before(node):
                    rule(node)
            graph.eliminate_dead_code()


def install(config: VllmConfig) -> bool:
    """Returns whether vLLM will run the pass. The pass is also part of its compile cache's key."""
    compilation = config.compilation_config
    settings = compilation.inductor_compile_config
    if not isinstance(settings.get(PASS_KEY), Fusion):
        compilation.inductor_compile_config = settings | {PASS_KEY: Fusion(settings.get(PASS_KEY))}
    return compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor"
