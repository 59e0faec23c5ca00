"""Attention's gradients in plain PyTorch."""

import torch
from torch import Tensor

from tilewright.ops.attention.backward.plan.tilings import Gradients
from tilewright.ops.attention.plan.problem import Problem, Tensors
from tilewright.ops.attention.reference import QUERIES_AT_ONCE, Sequence, logits_of, sequences_of


def _of_sequence(problem: Problem, t: Tensors, grads: Gradients, sequence: Sequence) -> None:
    def grouped(x: Tensor) -> Tensor:
        """`[queries, heads, ...]` as `[kv_heads, group, queries, ...]`."""
        return x.float().transpose(0, 1).unflatten(0, (problem.kv_heads, problem.group))

    seen = sequence.seen[1:] if problem.packed else sequence.seen
    k, v = t.k_cache[seen].float(), t.v_cache[seen].float()
    dk, dv = torch.zeros_like(k), torch.zeros_like(v)
    scale, cap, own = problem.softmax_scale, problem.options.softcap, sequence.tokens
    for rank in torch.arange(sequence.queries, device="cpu").split(QUERIES_AT_ONCE):
        q, out, dout = (x[own][rank].float() for x in (t.q, t.out, grads.out))
        lse = t.lse.mT[own][rank]
        deltas = (grads.deltas.mT[own][rank] + (out * dout).sum(-1)).where(lse != -torch.inf, 0)
        grads.deltas.mT[own][rank] = deltas
        q, dout, lse, deltas = map(grouped, (q, dout, lse.where(lse != -torch.inf, 0), deltas))
        scores = torch.einsum("hgqd,khd->hgqk", q, k)
        logits = logits_of(problem, t, sequence, scores.flatten(0, 1), rank).view(scores.shape)
        probs = (logits - lse[..., None]).exp()
        dscores = probs * (torch.einsum("hgqd,khd->hgqk", dout, v) - deltas[..., None]) * scale
        if cap:
            dscores *= 1 - (scores * (scale / cap)).tanh().square()
        dq = torch.einsum("hgqk,khd->qhgd", dscores, k)
        grads.q[own][rank] = dq.flatten(1, 2).to(problem.dtype)
        dk += torch.einsum("hgqk,hgqd->khd", dscores, q)
        dv += torch.einsum("hgqk,hgqd->khd", probs, dout)
    grads.k[seen], grads.v[seen] = dk.to(problem.dtype), dv.to(problem.dtype)


@torch.autocast("cpu", enabled=False)
def run(problem: Problem, t: Tensors, grads: Gradients) -> None:
    """`grads` come as they are to be for queries that see no key."""
    for sequence in sequences_of(problem, t, 0):
        _of_sequence(problem, t, grads, sequence)
