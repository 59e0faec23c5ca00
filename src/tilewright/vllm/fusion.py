"""A pass over vLLM's compiled graphs, which fuses what lies between the products.

A gate and a residual move into the product before them. Norms become ours, which let the next
product start early, and they quantize its input. The pass runs after vLLM's own fusions, so a norm
that has joined an all-reduce stays there.
"""

from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode, VllmConfig

from tilewright.ops.norm.api import MAX_WIDTH
from tilewright.vllm.ops import GATE, LINEAR, NORM, input_block

aten = torch.ops.aten
VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.alias.default)
RMS_NORM, ADD_RMS_NORM = ir.ops.rms_norm.torch_op, ir.ops.fused_add_rms_norm.torch_op
HALVES = (torch.float16, torch.bfloat16)
PASS_KEY = "post_grad_custom_post_pass"


def _value(node: Node) -> Any:
    return node.meta["val"]


def _arguments(node: Any) -> dict[str, Any]:
    """By name, in their order."""
    declared = node.target._schema.arguments
    given = dict(zip((x.name for x in declared), node.args, strict=False)) | node.kwargs
    return {x.name: given.get(x.name, x.default_value) for x in declared}


def _call(graph: Graph, target: Any, *arguments: Any) -> Node:
    node, values = graph.call_function(target, arguments), map_arg(arguments, _value)
    with detect_fake_mode(values):  # type: ignore[union-attr]
        node.meta["val"] = target(*values)
    return node


def _rows(node: Node) -> Node:
    return _call(node.graph, aten.reshape.default, node, [-1, _value(node).shape[-1]])


def _replace(old: Node, new: Node) -> None:
    """`new` is `[tokens, width]`, and `old` has the tokens in one of its dimensions."""
    shape = [size if isinstance(size, int) else -1 for size in _value(old).shape]
    old.replace_all_uses_with(_call(old.graph, aten.reshape.default, new, shape))


def _is_rows(node: Any) -> bool:
    """Whether it is 16-bit rows, one after another, that `_rows` and `_replace` can take."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, torch.Tensor) or value.dtype not in HALVES or value.dim() < 2:
        return False
    symbols = sum(not isinstance(size, int) for size in value.shape)
    return symbols <= 1 and isinstance(value.shape[-1], int) and value.is_contiguous()


def _sole_source(node: Node) -> Node | None:
    """What `node` is a view of, with the same rows, if nothing else reads it or its views."""
    width = _value(node).shape[-1]
    while len(node.users) == 1 and node.target in VIEWS:
        node = node.args[0]  # type: ignore[assignment]
    return node if len(node.users) == 1 and _value(node).shape[-1:] == (width,) else None


def _fused(result: Node, **extras: Any) -> Node | None:
    """The product that makes `result`, with `extras` in its epilogue, if there is one with room."""
    source = _sole_source(result)
    if source is None or source.target is not LINEAR:
        return None
    given = _arguments(source)
    if given["residual"] or ("gate" in extras and given["gate"]):
        return None
    extras = {name: _rows(x) if isinstance(x, Node) else x for name, x in extras.items()}
    return _call(result.graph, LINEAR, *(given | extras).values())


def _fused_sum(first: Any, second: Any) -> Node | None:
    if not (_is_rows(first) and _is_rows(second)) or first is second:
        return None
    if (
        str(_value(first).shape) != str(_value(second).shape)
        or _value(first).dtype != _value(second).dtype
    ):
        return None
    return _fused(second, residual=first) or _fused(first, residual=second)


def _size_from_input(node: Node) -> None:
    """A product whose result is also asked for its size would stay, beside the fused one."""
    for given in node.graph.find_nodes(op="placeholder"):
        for dim, size in enumerate(getattr(given.meta.get("val"), "shape", ())):
            if str(size) == str(_value(node)):
                node.args = (given, dim)
                return


def _fuse_gate(node: Node) -> None:
    x, activation = _arguments(node).values()
    if _is_rows(x) and (fused := _fused(x, gate=activation)):
        _replace(node, fused)


def _fuse_residual(node: Node) -> None:
    if not node.kwargs and (fused := _fused_sum(*node.args)):
        _replace(node, fused)


def _take_norm(node: Node) -> None:
    graph, given = node.graph, _arguments(node)
    x, addend, weight = given["x"], given.get("x_residual"), given["weight"]
    # A weight that the graph works out would need a launch of its own.
    if given["variance_size"] or weight is None or weight.op != "placeholder":
        return
    if not all(map(_is_rows, filter(None, (x, addend)))) or _value(x).shape[-1] > MAX_WIDTH:
        return
    if _value(weight).shape != _value(x).shape[-1:] or _value(addend or x).dtype != _value(x).dtype:
        return
    total = addend and _fused_sum(addend, x)
    inputs = (total, None) if total else (_rows(x), addend and _rows(addend))
    made = _call(graph, NORM, *inputs, weight, given["epsilon"], None, None)
    normed = _call(graph, getitem, made, 0)
    if not addend:
        return _replace(node, normed)
    results = (normed, total or _call(graph, getitem, made, 2))
    for user in list(node.users):
        _replace(user, results[user.args[1]])  # type: ignore[index]


def _quantize_in_norm(node: Node) -> None:
    graph, given = node.graph, _arguments(node)
    normed = given["fp8_input"] and _sole_source(given["x"])
    made = normed.args[0] if normed and normed.target is getitem and normed.args[1] == 0 else None
    if not isinstance(made, Node) or made.target is not NORM:
        return
    static = given["static_scale"]
    if static and static.op != "placeholder":  # Its view must come before the norm.
        made.prepend(static)
    with graph.inserting_before(made):
        block = list(input_block(given["block"], static))
        quantizing = _call(graph, NORM, *made.args[:4], block, static)
        codes, scales = (_call(graph, getitem, quantizing, i) for i in range(2))
    made.replace_all_uses_with(quantizing)
    node.args = (codes, None if static else scales, *node.args[2:])


RULES = (
    (aten.sym_size.int, _size_from_input),
    (GATE, _fuse_gate),
    (aten.add.Tensor, _fuse_residual),
    (ADD_RMS_NORM, _take_norm),
    (RMS_NORM, _take_norm),
    (LINEAR, _quantize_in_norm),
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
