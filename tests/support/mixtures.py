"""Arguments for `fused_moe`, and its meaning as a loop in float64."""

from dataclasses import dataclass, replace

import torch
from codes import values_of
from conftest import plan_anew
from drawing import FLOATS

import tilewright as tw
from tilewright.runtime.devices import target_of

INDICES = (torch.int32, torch.int64)


def by_token(
    x, gate_up, down, topk_weights, topk_ids, activation, rounding=torch.float64, **extras
):
    """The hidden values and each expert's result are rounded to `rounding`."""
    first, second, get = values_of(gate_up), values_of(down), extras.get

    def of(name, expert, default):
        return extras[name][expert].double() if name in extras else default

    def as_input(row, weight, scale):
        if get("input_dtype") is None:
            return row.to(rounding).double()
        block = (1, -1 if scale is not None else weight.block[1])
        return values_of(
            tw.quantize(row[None].float(), get("input_dtype"), block=block, scale=scale)
        )[0]

    factors = get("weight_on_input") or "input_smooth" in extras
    as_they_are, x = isinstance(x, tw.Quantized) and not factors, values_of(x)
    total = torch.zeros_like(x)
    table = extras["expert_map"].tolist() if "expert_map" in extras else range(len(second))
    for token, (ids, weights) in enumerate(
        zip(topk_ids.tolist(), topk_weights.tolist(), strict=True)
    ):
        for chosen, weight in zip(ids, weights, strict=True):
            e = table[chosen] if 0 <= chosen < len(table) else -1
            if not 0 <= e < len(second):
                continue
            before, after = (weight, 1) if get("weight_on_input") else (1, weight)
            row = x[token].double() * of("input_smooth", e, 1) * before
            row = row if as_they_are else as_input(row, gate_up, get("input_scale"))
            sums = first[e] @ row + of("gate_up_bias", e, 0)
            hidden = activation(*sums.chunk(1 + get("gated", True))) * of("hidden_smooth", e, 1)
            hidden = as_input(hidden.to(rounding), down, get("hidden_scale"))
            total[token] += ((second[e] @ hidden + of("down_bias", e, 0)) * after).to(rounding)
    return total


@dataclass
class Mixture:
    backend: object

    @staticmethod
    def on(backend, monkeypatch):
        """`fused_moe` takes no pipeline, so for the portable one the target loses the other."""
        portable = backend.name == "portable"
        plan_anew(monkeypatch, portable and (lambda d: replace(target_of(d), hopper_veto="no")))
        return Mixture(backend)

    def arguments(self, tokens, count, top_k, hidden, inner, gated=True):
        integers, generator = self.backend.integers, self.backend.generator
        ids = torch.randint(count, (tokens, top_k), generator=generator, dtype=torch.int32)
        return {
            "x": integers(tokens, hidden),
            "gate_up": integers(count, inner * (1 + gated), hidden),
            "down": integers(count, hidden, inner),
            "topk_weights": integers(tokens, top_k, dtype=torch.float32) / 4,
            "topk_ids": ids.to(self.backend.device),
            "activation": (lambda gate, up: gate.clamp(min=-8) - up) if gated else torch.relu,
            "gated": gated,
        }

    def run(self, arguments, products=2):
        before = len(self.backend.ran)
        y = tw.fused_moe(**arguments)
        ran = self.backend.ran[before:]
        if self.backend.name == "reference":
            assert set(ran) <= {"reference"}
        else:
            assert ran == [self.backend.name] * products
        return y

    def check_exact(self, arguments, products=2):
        y = self.run(arguments, products)
        assert y is arguments.get("out", y)
        assert torch.equal(y, by_token(**arguments, rounding=y.dtype).to(y.dtype))


def routed(
    row, top_k, scoring="softmax", renormalize=True, bias=None, groups=1, top_groups=1, scale=1
):
    scores = (row.double().softmax(0) if scoring == "softmax" else row.double().sigmoid()).tolist()
    choice = scores if bias is None else [s + b for s, b in zip(scores, bias.tolist(), strict=True)]
    size = len(choice) // groups

    def worth(group):
        return sum(sorted(choice[group * size :][:size])[-1 if bias is None else -2 :])

    kept = sorted(range(groups), key=worth, reverse=True)[:top_groups]
    ids = sorted((e for e in range(len(row)) if e // size in kept), key=lambda e: -choice[e])[
        :top_k
    ]
    total = sum(scores[e] for e in ids) if renormalize else 1
    return [scores[e] / total * scale for e in ids], ids


def ids_among(draws, count, *shape):
    """Some are out of range, on either side."""
    ids = torch.randint(-1, count + 1, shape, generator=draws.backend.generator)
    return ids.to(draws.backend.device, draws.pick(*INDICES))


def options_for(draws, x, gate_up, down):
    (experts, hidden, inner), integers = down.shape, draws.backend.integers
    widths = {"gate_up_bias": gate_up.shape[1], "down_bias": hidden}
    widths |= {"input_smooth": hidden, "hidden_smooth": inner}
    options = {
        name: integers(experts, width, dtype=draws.pick(*FLOATS)) / 2
        for name, width in widths.items()
    }
    options["expert_map"] = ids_among(draws, experts, draws.size(2 * experts, 0))
    options["out"] = integers(*x.shape, dtype=draws.pick(x.dtype, *FLOATS))
    return {name: t for name, t in options.items() if draws.pick(True, False, False)}
