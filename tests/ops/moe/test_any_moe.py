"""Routing and experts of drawn shapes, layouts, formats and options."""

import pytest
import torch
from calls import launching
from drawing import FLOATS, Draws, examples, guarded
from hypothesis import note
from mixtures import Mixture, by_token, ids_among, options_for, routed

import tilewright as tw


@examples(20)
def test_any_mixture_is_exact(portable, rng):
    draws, dtype = Draws(rng, portable), rng.choice(FLOATS)
    sizes = draws.size(20, 0), draws.size(7), draws.size(3), draws.size(70), draws.size(40)
    with pytest.MonkeyPatch.context() as patches:
        mixture = Mixture.on(portable, patches)
        given = mixture.arguments(*sizes, gated=draws.flag())
        given |= {name: given[name].to(dtype) for name in ("x", "gate_up", "down")}
        given["x"] = given["x"].sign() / 4  # so that float16 holds every sum
        given["topk_ids"] = ids_among(draws, sizes[1], sizes[0], sizes[2])
        given["topk_weights"] = given["topk_weights"].to(draws.pick(*FLOATS))
        given |= options_for(draws, given["x"], given["gate_up"], given["down"])
        given = {name: draws.placed(t) if torch.is_tensor(t) else t for name, t in given.items()}
        for name in ("gate_up", "down"):
            if draws.flag():
                given[name] = draws.with_perm(draws.quantized(given[name].shape, dtype))
        given["weight_on_input"] = draws.flag()
        note(f"{sizes} with {[*given]}, on the input: {given['weight_on_input']}")
        with guarded(given.get("out")):
            y = mixture.run(given, products=2 * bool(sizes[0]))
    assert y is given.get("out", y)
    assert torch.equal(y, by_token(**given, rounding=dtype).to(y.dtype))


@examples(40)
def test_any_routing_chooses_the_best(portable, rng):
    draws = Draws(rng, portable)
    groups, size = draws.pick(1, draws.size(9)), draws.size(40)
    top_groups, tokens = draws.size(groups), draws.size(9, 0)
    options = {"groups": groups, "top_groups": top_groups, "renormalize": draws.flag()}
    options |= {"scoring": draws.pick("softmax", "sigmoid"), "scale": draws.pick(1, 2.5, -1.0)}
    if draws.flag():
        bias = portable.normal(groups * size, dtype=draws.pick(*FLOATS), std=0.1)
        options["bias"] = draws.placed(bias - draws.pick(0, 2))
    top_k = draws.size(min(top_groups * size, 12))
    logits = draws.placed(portable.normal(tokens, groups * size, dtype=draws.pick(*FLOATS)))
    note(f"the top {top_k} with {options}")
    with guarded(), launching(portable, bool(tokens)):
        weights, ids = tw.route(logits, top_k, **options)
    expected = [routed(row, top_k, **options) for row in logits]
    assert ids.tolist() == [one[1] for one in expected]
    torch.testing.assert_close(
        weights.cpu(), torch.tensor([w for w, _ in expected]).view(-1, top_k)
    )
