"""`calibration=`: GPTQ, static scales and SmoothQuant, a block at a time."""

import copy
import weakref

import families
import pytest
import torch
from codes import values_of
from conftest import GPU, seldom
from folders import assert_same_logits, assert_same_values, formats_of, tiny
from tiny_models import DEVICE

import tilewright as tw
from tilewright.checkpoints.filling import Filler
from tilewright.formats.numbers import FORMATS
from tilewright.models.calibrating import calibrate, fitting, stepping
from tilewright.models.calibration import inputs_of
from tilewright.ops.quantize import gptq

pytestmark = pytest.mark.usefixtures("reference_only")


def ids(batches=4, rows=4, length=32, seed=0):
    return list(torch.randint(96, (batches, rows, length), generator=torch.manual_seed(seed)))


def correlated(tokens, columns, seed=0):
    """Most of their energy lies in a few directions, as a model's inputs do."""
    mixing = torch.randn(8, columns, generator=torch.manual_seed(0))
    torch.manual_seed(seed + 1)
    return torch.randn(tokens, 8) @ mixing + 0.3 * torch.randn(tokens, columns)


@torch.no_grad()
def error(model, stock, x):
    got, expected = (getattr(y := m(x.to(DEVICE)), "logits", y) for m in (model, stock))
    return float((got - expected).norm() / expected.norm())


def patched(stock, **options):
    return tw.patch(copy.deepcopy(stock), **options)


def test_gptq_is_the_papers_algorithm():
    """Step by step in float64, with an inverse for each column."""
    x, weight = correlated(300, 80).double(), torch.randn(6, 80)
    how = (torch.tensor([300.0]), FORMATS["int4"], (1, 32), False)
    q = gptq.gptq(weight[None], (x.T @ x).float()[None], *how)[0]
    hessian = x.T @ x
    hessian.diagonal().add_(gptq.FLOOR * hessian.diagonal().mean())
    hessian.diagonal().mul_(1 + gptq.LEAST_DAMPING + gptq.DOUBT * 80 / 300)
    order, left = hessian.diagonal().argsort(descending=True), weight.double()
    for i, k in enumerate(order):
        scale, zero = q.scale[:, k // 32].double(), q.zero[:, k // 32].double()
        rounded = (((left[:, k] / scale).round() + zero).clamp(0, 15) - zero) * scale
        inverse = hessian[order[i:]][:, order[i:]].inverse()[0]
        left[:, order[i:]] -= (left[:, k] - rounded).outer(inverse / inverse[0])
    torch.testing.assert_close(values_of(q), left)


@pytest.mark.parametrize(
    "weights, block",
    [*((name, None) for name in FORMATS), ("int4", (5, 24)), ("fp8", (-1, -1))],
)
def test_a_layer_errs_far_less_on_inputs_like_its_data(weights, block):
    stock, options = torch.nn.Linear(160, 24).to(DEVICE), {"weights": weights, "block": block}
    data = correlated(1024, 160).to(DEVICE).chunk(4)
    fitted, rounded = patched(stock, **options, calibration=data), patched(stock, **options)
    assert repr(fitted.weight.data) == repr(rounded.weight.data)
    unseen = correlated(256, 160, seed=1)
    assert error(fitted, stock, unseen) < 0.6 * error(rounded, stock, unseen)


@pytest.mark.parametrize(
    "x",
    [torch.zeros(64, 32), torch.ones(1, 32), torch.ones(10**5, 32), torch.eye(32)[:3] * 1e15],
    ids=["zeros", "one token", "rank one", "dead columns"],
)
def test_a_singular_layer_stays_near_its_weights(x, caplog):
    stock = torch.nn.Linear(32, 16).to(DEVICE)
    weight = patched(stock, weights="int4", calibration=[x.to(DEVICE)]).weight
    assert (values_of(weight) - stock.weight).norm() < 0.2 * stock.weight.norm()
    assert ("fewer tokens than columns" in caplog.text) == (len(x) < 32)


def test_damping_grows_until_there_is_a_factor():
    hessian = torch.tensor([[[1.0, 1.5], [1.5, 1.0]], [[1.0, 0.5], [0.5, 1.0]]])
    shares = gptq._feedback(hessian, torch.full((2, 1), 0.01))[:, 1, 0]
    torch.testing.assert_close(shares, torch.tensor([1.5 / 2, 0.5 / 1.01]))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.one_in(2)
def test_a_model_comes_nearer_and_loads_to_the_same_bits(family, tmp_path):
    stock = tiny(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 2})
    stock.save_pretrained(tmp_path)
    options = {"weights": "int4", "block": (1, 32), "head": family == "gpt2"}
    fitted = patched(stock.to(DEVICE), **options, calibration=iter(ids()))
    rounded, unseen = patched(stock, **options), torch.cat(ids(seed=1))
    assert formats_of(fitted) == formats_of(rounded)
    assert error(fitted, stock, unseen) < 0.95 * error(rounded, stock, unseen)
    if not GPU:  # There, a weight's strides choose the kernel, and so the order of sums.
        assert_same_values(tw.load(tmp_path, **options, calibration=ids()), fitted)


def test_loading_holds_one_plain_block_and_one_blocks_hessians(tmp_path, monkeypatch):
    tiny(num_hidden_layers=3).save_pretrained(tmp_path)
    plain, hessians, counts = weakref.WeakValueDictionary(), weakref.WeakSet(), []
    fill, fit = Filler.fill_one, calibrate.fit_linear

    def filling(self, name, places):
        fill(self, name, places)
        if "_proj" in name:
            plain[name] = self.model.get_parameter(name)

    def fitting(path, job, seen, activations):
        hessians.add(seen)
        counts.append((len(plain), len(hessians)))
        fit(path, job, seen, activations)

    monkeypatch.setattr(Filler, "fill_one", filling)
    monkeypatch.setattr(calibrate, "fit_linear", fitting)
    tw.load(tmp_path, weights="int4", calibration=ids(2))
    assert counts == [(left, 1) for left in range(7, 0, -1)] * 3


@pytest.mark.parametrize("most", [1, fitting.MOST_ELEMENTS])
def test_an_expert_with_no_tokens_is_fitted_to_the_others(monkeypatch, most):
    monkeypatch.setattr(fitting, "MOST_ELEMENTS", most)
    torch.manual_seed(0)
    stock, x = tw.nn.MoE(64, 32, 3, 1).to(DEVICE), correlated(600, 64).to(DEVICE)
    stock.router.weight.data[1:] = torch.stack([-stock.router.weight[0], torch.zeros_like(x[0])])
    assert stock.routing(x)[1].unique().tolist() == [0, 1]
    fitted, rounded = (patched(stock, weights="nvfp4", calibration=data) for data in ([x], None))
    for model in (stock, fitted, rounded):
        model.router.weight.data = model.router.weight.data.roll(1, 0)
    unseen = correlated(200, 64, seed=1).to(DEVICE)
    unseen = unseen[stock.routing(unseen)[1][:, 0] == 2]
    assert error(fitted, stock, unseen) < 0.7 * error(rounded, stock, unseen)


class Skipping(torch.nn.Module):
    """Its last block takes the results of both that are before it."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(4))
        self.unused = torch.nn.Linear(32, 32)

    def forward(self, x):
        first = self.blocks[0](x)
        return self.blocks[3](self.blocks[2](self.blocks[1](first)) + first)


def test_a_model_may_read_older_results_and_leave_layers_unused(caplog):
    stock, x = Skipping().to(DEVICE), correlated(256, 32).to(DEVICE)
    model = patched(stock, weights="int4", calibration=x.chunk(2))
    with torch.no_grad():
        first = model.blocks[0](x)
        given = (model.blocks[2](model.blocks[1](first)) + first).chunk(2)
    assert_same_values(model.blocks[3], patched(stock.blocks[3], weights="int4", calibration=given))
    assert_same_values(model.unused, patched(stock.unused, weights="int4"))
    assert "gave unused no input" in caplog.text and model.training


class Deciding(Skipping):
    """Its last block takes a `choice` that is made from the first one's result."""

    def __init__(self, choice):
        super().__init__()
        self.choice = choice

    def forward(self, x):
        return self.blocks[3](self.before_last(x))

    def before_last(self, x):
        first = self.blocks[0](x)
        return self.blocks[2](self.blocks[1](first)) * self.choice(first)


CHOICES = {
    "mask": lambda t: t > 0,
    "index": lambda t: t.argmax(0) + 1,
    "branch": lambda t: torch.arange(32, device=DEVICE) if t.max().item() > 0 else 1,
    "cleaned": lambda t: t.clone().nan_to_num_(1),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_an_older_result_may_steer_a_block_through_what_holds_no_nan(choice):
    stock, x = Deciding(CHOICES[choice]).to(DEVICE), correlated(256, 32).to(DEVICE)
    model = patched(stock, weights="int4", calibration=x.chunk(2))
    with torch.no_grad():
        given = [model.before_last(half) for half in x.chunk(2)]
    assert_same_values(model.blocks[3], patched(stock.blocks[3], weights="int4", calibration=given))


QUICK = ("gemma3n_text", "jetmoe")
SHARING_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "intermediate_size": 64}
SHARING_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
SHARING_KEYS |= {"activation_sparsity_pattern": [0.0] * 4}


@pytest.mark.parametrize(
    "family", [x if x in QUICK else seldom(x) for x in families.NAMES if x not in families.UNMADE]
)
@torch.no_grad()
@pytest.mark.one_in(2)
def test_in_any_family_each_block_gets_what_a_whole_pass_gives_it(family, monkeypatch):
    monkeypatch.setitem(families.CHANGES, "gemma3n_text", SHARING_KEYS)
    # As after `torch.compile`. BLT's entropy then takes NaN in silence.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    model, batch, results = tw.patch(families.build(family)), ids(1, 1, 12)[0], []
    blocks = stepping.blocks_of(model, {m for m in model.modules() if hasattr(m, "weight")})

    def first_of(result):
        return result if isinstance(result, torch.Tensor) else result[0]

    def recording(block, forward, /, *args, **kwargs):
        result = forward(*args, **kwargs)
        results.append(first_of(result).clone())
        return result

    with stepping.intercepted(blocks, recording):
        model(input_ids=batch, use_cache=False)
    stepper = stepping.Stepper(model, blocks, [batch])
    for _, expected in zip(stepper.steps(), results, strict=True):
        torch.testing.assert_close(first_of(next(stepper.calls())()), expected)
    wide = [n.rpartition(".")[0] for n, t in model.named_parameters() if max(t.shape or [0]) > 999]
    tw.patch(model, weights="int8", activations="int8", skip=wide, calibration=[batch])
    assert model(input_ids=batch).logits.nan_to_num(torch.nan, neginf=0).isfinite().all()


def with_outliers(family, dtype=torch.float32):
    """A few channels of each norm are large, and the weights that meet them small."""
    model = tiny(family)
    for name, t in model.named_parameters():
        if "layernorm.weight" in name:
            t.data[::16] *= 60
        elif any(x in name for x in ("q_proj", "k_proj", "v_proj", "gate", "up_proj")):
            t.data[..., ::16] /= 60
    for t in model.parameters():  # As when it is loaded, its rotation stays in float32.
        t.data = t.data.to(dtype)
    return model.to(DEVICE)


@pytest.mark.parametrize(
    "family, dtype",
    [("llama", torch.float32), ("llama", torch.float16), ("mixtral", torch.float32)],
    ids=str,
)
def test_smoothing_makes_int8_inputs_bear_outliers(family, dtype, tmp_path):
    stock, options = with_outliers(family, dtype), {"weights": "int8", "activations": "int8"}
    model, unseen = patched(stock, **options, calibration=ids()), torch.cat(ids(seed=1))
    before, after = (m.model.layers[0].post_attention_layernorm.weight for m in (stock, model))
    assert ((before / after)[::16] >= 16).all() and not (before / after).log2().frac().any()
    assert error(model, stock, unseen) < 0.5 * error(patched(stock, **options), stock, unseen)
    assert inputs_of(model.model.layers[0].self_attn.q_proj).scale > 0
    tw.save(model, tmp_path, strict=family == "llama")
    assert_same_logits(tw.load(tmp_path), model)


def test_factors_go_only_where_they_change_nothing():
    """This norm's result also goes around the layer, so the input stays as it is, and dynamic."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer = torch.nn.LayerNorm(256), torch.nn.Linear(256, 256)

        def forward(self, x):
            return (x := self.norm(x)) + self.layer(x)

    stock = torch.nn.Sequential(Block()).to(DEVICE)
    stock[0].norm.weight.data[0] = 100
    data = [torch.randn(256, 256, device=DEVICE)]
    model = patched(stock, weights="int8", activations="int8", calibration=data)
    assert torch.equal(model[0].norm.weight, stock[0].norm.weight)
    assert inputs_of(model[0].layer) == ("int8", None, 0)


def test_a_static_scale_is_of_the_largest_input_where_weights_have_no_groups():
    stock, x = tw.nn.MoE(32, 32, 2, 1).to(DEVICE), correlated(200, 32).to(DEVICE)
    options = {"weights": "fp8", "activations": "fp8", "calibration": x.chunk(2)}
    model = patched(stock, **options)
    assert model.input_scale == pytest.approx(float(x.abs().max()) / 448) and model.hidden_scale
    assert error(model, stock, x) < 0.1
    assert patched(stock, **options, block=(1, 16)).input_scale is None


def test_after_an_error_no_weight_has_changed():
    model = tiny(num_hidden_layers=2).to(DEVICE)
    model.model.layers[0].input_layernorm.weight.data[0] = 100
    model.model.layers[1].post_attention_layernorm.weight.data[0] = torch.inf
    before, parameters = copy.deepcopy(model), list(model.parameters())
    with pytest.raises(ValueError, match=r"inputs of model.layers.1.mlp.gate_proj hold NaN or inf"):
        tw.patch(model, weights="int8", activations="int8", calibration=ids(1))
    assert_same_values(model, before)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert inputs_of(model.model.layers[0].mlp.up_proj) == (None, None, 0)


@pytest.mark.parametrize(
    "calibration, message",
    [
        ([], "calibration is empty"),
        ("some text", "want an iterable of token ids"),
        (["some text"], r"calibration\[0\] is a str: want token ids"),
        ([torch.zeros(1, 0).long()], "calibration has no tokens"),
        ([torch.zeros(8).long()], r"is torch.int64 \[8\]: want token ids"),
        ([torch.zeros(1, 8)], r"is torch.float32 \[1, 8\]: want token ids"),
        ([*ids(1), torch.tensor([[96]])], r"calibration\[1\] has token 96: want 0 to 95"),
        (ids(1, 1, 33), "has rows of 33 tokens: want at most 32"),
    ],
)
def test_bad_data_is_refused_before_anything_changes(calibration, message):
    model = tiny("gpt2")
    with pytest.raises((ValueError, TypeError), match=message):
        tw.patch(model, weights="int4", calibration=calibration)
    assert type(model.lm_head) is torch.nn.Linear and not formats_of(model)


def test_calibration_needs_plain_weights_and_a_format(tmp_path):
    tw.save(tw.patch(tiny(), weights="int8"), tmp_path)
    for call in (lambda **x: tw.patch(tiny(), **x), lambda **x: tw.load(tmp_path, **x)):
        with pytest.raises(ValueError, match="calibration needs a format in weights"):
            call(calibration=ids(1))
    with pytest.raises(ValueError, match="is already quantized"):
        tw.load(tmp_path, weights="int4", calibration=ids(1))
    with pytest.raises(ValueError, match="calibration is given with a group"):
        tw.load(tmp_path, weights="int4", calibration=ids(1), group=object())
