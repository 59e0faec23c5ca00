"""Our modules and their weights, saved, moved and copied. `test_prepack.py` has the views."""

import copy
import io
import pkgutil
import zipfile

import pytest
import torch
from codes import FORMATS, values_of
from conftest import ROOT, needs_gpu

import tilewright as tw

pytestmark = pytest.mark.usefixtures("reference_only")
X = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
KINDS = [(None, False), *((format, packs) for format in FORMATS for packs in (False, True))]


def built(format, packs, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(tw.nn.Linear(64, 32), tw.nn.MoE(32, 32, 3, 2))
    for layer, name in [(model[0], "weight"), (model[1], "gate_up"), (model[1], "down")]:
        if format:
            weight = getattr(layer, name)
            codes = tw.quantize(weight, format, block=(1, 16), symmetric="int" not in format)
            setattr(layer, name, torch.nn.Parameter(tw.prepack(codes) if packs else codes, False))
    return model


def file_of(thing):
    torch.save(thing, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def loaded(into, model, **options):
    into.load_state_dict(torch.load(file_of(model.state_dict()), weights_only=True), **options)
    return into


def kinds_of(model):
    return [
        (isinstance(p, torch.nn.Parameter), getattr(p, "format", None), p.requires_grad)
        for p in model.parameters()
    ]


# From a model, and another that is built alike, to one that should equal the first.
JOURNEYS = {
    "load_state_dict": lambda model, other: loaded(other, model),
    "assign": lambda model, other: loaded(other, model, assign=True),
    "assign on meta": lambda model, other: loaded(other.to("meta"), model, assign=True),
    "to_empty": lambda model, other: loaded(other.to("meta").to_empty(device="cpu"), model),
    "a whole module": lambda model, _: torch.load(file_of(model), weights_only=False),
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "share_memory": lambda model, _: copy.deepcopy(model).share_memory(),
}


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("journey", JOURNEYS)
def test_a_module_arrives_whole_and_shares_nothing(kind, journey):
    model, other = built(*kind, 0), built(*kind, 1)
    expected, arrived = model(X), JOURNEYS[journey](model, other)
    assert kinds_of(arrived) == kinds_of(model)
    model.load_state_dict(built(*kind, 2).state_dict())
    assert torch.equal(arrived(X), expected) and not torch.equal(model(X), expected)


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_to_changes_the_dtype_and_no_code(kind):
    model, original = built(*kind, 0).to(torch.bfloat16), built(*kind, 0)
    assert kinds_of(model) == kinds_of(original) and model(X.bfloat16()).dtype == torch.bfloat16
    for got, was in zip(model.parameters(), original.parameters(), strict=True):
        wanted = was if isinstance(was, tw.Quantized) else was.bfloat16()
        assert got.dtype == torch.bfloat16 and torch.equal(values_of(got), values_of(wanted))


@needs_gpu
@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_to_the_gpu_and_back(kind):
    model = built(*kind, 0)
    expected = model(X)
    assert (model.cuda()(X.cuda()).cpu() - expected).norm() < 1e-5 * expected.norm()
    state = torch.load(file_of(model.state_dict()), map_location={"cuda:0": "cpu"})
    assert all(t.is_cpu for t in state.values()) and torch.equal(model.cpu()(X), expected)


@torch.no_grad()
@pytest.mark.parametrize("format", FORMATS)
def test_codes_load_into_any_module_that_can_hold_their_values(format):
    model = built(format, True, 0)
    for into in (built(format, False, 1), built(None, False, 1)):
        torch.testing.assert_close(loaded(into, model)(X), model(X))
    assigned = loaded(built(None, False, 1), model, assign=True)
    assert assigned[1].down.format == format and torch.equal(assigned(X), model(X))
    with pytest.raises(RuntimeError, match="want them quantized alike"):
        loaded(model, built(None, False, 1))


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize("saved", [lambda model: model, torch.nn.Module.state_dict])
def test_a_file_holds_the_codes_in_their_public_order_only(format, saved):
    model = built(format, True, 0)
    with zipfile.ZipFile(file_of(saved(model))) as file:
        held = b"".join(map(file.read, file.namelist()))
    for weight in (model[0].weight, model[1].gate_up, model[1].down):
        assert weight.qdata.numpy().tobytes() in held
        assert weight.parts.data.numpy().tobytes() not in held


@pytest.mark.parametrize(
    "where, device", [("meta", "meta"), ({"cpu": "meta"}, "meta"), (lambda held, _: held, "cpu")]
)
def test_map_location_moves_a_tensor_with_its_codes(where, device):
    weight = torch.load(file_of(built("int4", True, 0)[0].weight), map_location=where)
    assert {t.device.type for t in (weight, weight.qdata, weight.scale, weight.zero)} == {device}


def test_a_perm_is_saved_and_to_empty_leaves_a_valid_one():
    codes, perm = torch.arange(8, dtype=torch.int8).view(2, 4), torch.tensor([2, 0, 3, 1])
    weight = tw.Quantized(codes, torch.ones(2, 2), block=(1, 2), perm=perm)
    empty = torch.empty_like(weight.to("meta"), device="cpu")
    assert sorted(empty.perm.tolist()) == [0, 1, 2, 3]
    assert torch.equal(values_of(empty.copy_(torch.load(file_of(weight)))), values_of(weight))


def test_setting_data_sets_the_codes_or_is_refused():
    weight, other = built("int4", True, 0)[0].weight, built("fp8", False, 1)[0].weight
    weight.data = other.data.half()
    with pytest.raises(ValueError, match="was set to a plain tensor: want a Quantized"):
        weight.data = torch.zeros(32, 64)
    assert weight.dtype == torch.float16 and torch.equal(values_of(weight), values_of(other))


@torch.no_grad()
def test_files_of_the_first_release_still_open():
    """Version 0.1.0 wrote them: for each format a layer or its `state_dict`, and its values."""
    folder = ROOT / "tests/data"
    states = torch.load(folder / "released_states.pt", weights_only=True)
    layers = torch.load(folder / "released_layers.pt", weights_only=False)
    assert tuple(states) == tuple(layers) == FORMATS
    for format, (state, values) in states.items():
        fresh = tw.patch(tw.nn.Linear(32, 4), weights=format, block=(1, 16))
        fresh.load_state_dict(state)
        for layer in (fresh, layers[format]):
            assert layer.weight.format == format and torch.equal(layer.weight.dequantize(), values)
            torch.testing.assert_close(layer(X[:, :32]), X[:, :32] @ values.T + state["bias"])


@pytest.mark.parametrize(
    "name",
    [
        *("formats.numbers:Format", "formats.quantized:Parts", "formats.quantized:_restored"),
        *("nn.linear:Linear", "nn.joint:Joint", "nn.moe:MoE", "models.conv1d:Conv1D"),
        *("models.attention:Routed", "models.cache:_enter", "models.cache:_leave"),
        *("models.experts:Fused", "models.routers:_on_our_linear"),
        "checkpoints.separate:SeparateExperts",
    ],
)
def test_what_pickled_models_of_the_first_release_name_is_still_there(name):
    assert callable(pkgutil.resolve_name(f"tilewright.{name}"))
