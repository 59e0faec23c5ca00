"""Finds the rotation of Q and K in a graph, and makes it one launch of ours.

vLLM's own models have an op for it. Those that it takes from transformers spell it out.
"""

from operator import getitem
from typing import Any

from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node
from vllm import ir

from tilewright.ops.rope.api import MAX_HEAD_SIZE
from tilewright.vllm.graphs import HALVES, RMS_NORM, VIEWS, arguments, aten, call, replace, value
from tilewright.vllm.ops import ROPE

ROTARY = ir.ops.rotary_embedding.torch_op
CUTS = (*VIEWS, RMS_NORM, getitem, aten.permute.default, aten.split_with_sizes.default)


def _fits(x: Node, size: int) -> bool:
    found = value(x)
    return found.dtype in HALVES and found.stride(-1) == 1 and size <= MAX_HEAD_SIZE


def _before_norm(x: Any, size: int) -> tuple[Node, Node | None, float]:
    """The heads, their weight and the epsilon, if `x` is a norm of each that nothing else reads."""
    norm = x
    while norm.target in VIEWS and len(norm.users) == 1:
        norm = norm.args[0]
    if norm.target is RMS_NORM and len(norm.users) == 1:
        heads, weight, eps, variance_size = arguments(norm).values()
        whole = weight and value(weight).shape == (size,) and not variance_size
        if whole and value(heads).shape[-1] == size and _fits(heads, size):
            return heads, weight, eps
    return x, None, 0.0


def take_rotary_op(node: Node) -> None:
    graph, (positions, q, k, size, table, is_neox) = node.graph, arguments(node).values()
    plain = is_neox and value(table).shape[-1] == size and value(positions).dim() == 1
    if not (plain and all(value(x).dim() == 2 and _fits(x, size) for x in (q, k))):
        return
    found = [_before_norm(x, size) for x in (q, k)]
    if not (found[0][1] and found[1][1] and found[0][2] == found[1][2]):
        found = [(q, None, 0.0), (k, None, 0.0)]
    heads = [
        call(graph, aten.reshape.default, source, [-1, value(x).shape[1] // size, size])
        for x, (source, *_) in zip((q, k), found, strict=True)
    ]
    halves = (call(graph, aten.slice.Tensor, table, 1, x, x + size // 2) for x in (0, size // 2))
    made = call(graph, ROPE, *heads, positions, *halves, found[0][1], found[1][1], found[0][2])
    for user in list(node.users):
        replace(user, call(graph, getitem, made, user.args[1]))


def _is(node: Any, target: Any) -> bool:
    return isinstance(node, Node) and node.target is target and not node.kwargs


def _spelled_out(total: Any) -> tuple[Node, ...] | None:
    """`x`, `cos` and `sin`, if it is `x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin`."""
    if total.kwargs or not all(_is(x, aten.mul.Tensor) for x in total.args):
        return None
    (x, cos), (turned, sin) = (product.args for product in total.args)
    if not _is(turned, aten.cat.default) or turned.args[1:] not in ((-1,), (3,)):
        return None
    negated, *first = turned.args[0]
    halves = [*first, *negated.args[:1]]
    if len(halves) != 2 or not _is(negated, aten.neg.default):
        return None
    if not all(isinstance(one, Node) for one in (x, cos, sin)) or value(x).dim() != 4:
        return None
    batch, _, tokens, size = value(x).shape
    cuts = [(x, 3, 0, size // 2), (x, 3, size // 2, 2**63 - 1)]
    if [_is(one, aten.slice.Tensor) and one.args for one in halves] != cuts or size % 2:
        return None
    tables = all(str(tuple(value(t).shape)) == str((1, 1, tokens, size)) for t in (cos, sin))
    alike = all(value(t).dtype == value(x).dtype and _fits(t, size) for t in (x, cos, sin))
    return (x, cos, sin) if isinstance(batch, int) and batch == 1 and tables and alike else None


def _origin(node: Any) -> Node:
    while node.target in CUTS:
        node = node.args[0]
    return node


def take_spelled_out(graph: Graph) -> None:
    """Q and K are the two that come from one product, and have the same tables."""
    pairs: dict[tuple[Node, ...], list[tuple[Node, Node]]] = {}
    for total in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if found := _spelled_out(total):
            pairs.setdefault((_origin(found[0]), *found[1:]), []).append((found[0], total))
    for (_, *tables), pair in pairs.items():
        if len(pair) != 2:
            continue
        with graph.inserting_before(pair[1][1]):
            unbatched = (call(graph, aten.select.int, x, 0, 0) for x, _ in pair)
            heads = [call(graph, aten.permute.default, x, [1, 0, 2]) for x in unbatched]
            size = value(heads[0]).shape[2]
            rows = [call(graph, aten.reshape.default, table, [-1, size]) for table in tables]
            made = call(graph, ROPE, *heads, None, *rows, None, None, 0.0)
            for i, (_, total) in enumerate(pair):
                result = call(graph, aten.permute.default, call(graph, getitem, made, i), [1, 0, 2])
                total.replace_all_uses_with(call(graph, aten.unsqueeze.default, result, 0))
    stable_topological_sort(graph)
