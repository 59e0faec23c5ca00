"""Reading and rewriting the graphs that Inductor is about to compile."""

from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg
from vllm import ir

aten = torch.ops.aten
VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.alias.default)
RMS_NORM = ir.ops.rms_norm.torch_op
HALVES = (torch.float16, torch.bfloat16)


def value(node: Node) -> Any:
    return node.meta["val"]


def arguments(node: Any) -> dict[str, Any]:
    """By name, in their order."""
    declared = node.target._schema.arguments
    given = dict(zip((x.name for x in declared), node.args, strict=False)) | node.kwargs
    return {x.name: given.get(x.name, x.default_value) for x in declared}


def call(graph: Graph, target: Any, *given: Any) -> Node:
    node, values = graph.call_function(target, given), map_arg(given, value)
    with detect_fake_mode(values):  # type: ignore[union-attr]
        node.meta["val"] = target(*values)
    return node


def as_rows(node: Node) -> Node:
    return call(node.graph, aten.reshape.default, node, [-1, value(node).shape[-1]])


def replace(old: Node, new: Node) -> None:
    """`new` is `[tokens, width]`, and `old` has the tokens in one of its dimensions."""
    shape = [size if isinstance(size, int) else -1 for size in value(old).shape]
    old.replace_all_uses_with(call(old.graph, aten.reshape.default, new, shape))


def is_rows(node: Any) -> bool:
    """Whether it is 16-bit rows, one after another, that `as_rows` and `replace` can take."""
    t = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(t, torch.Tensor) or t.dtype not in HALVES or t.dim() < 2:
        return False
    symbols = sum(not isinstance(size, int) for size in t.shape)
    return symbols <= 1 and isinstance(t.shape[-1], int) and t.is_contiguous()


def sole_source(node: Node) -> Node | None:
    """What `node` is a view of, with the same rows, if nothing else reads it or its views."""
    width = value(node).shape[-1]
    while len(node.users) == 1 and node.target in VIEWS:
        node = node.args[0]  # type: ignore[assignment]
    return node if len(node.users) == 1 and value(node).shape[-1:] == (width,) else None
