"""A config with any one field missing or mistyped loads rightly, or is refused by name."""

import copy
import json

import pytest
from folders import (
    AWQ,
    FP8,
    GPTQ,
    assert_same_logits,
    assert_same_values,
    edit_json,
    stock,
    tiny,
    write_quantized,
)

import tilewright as tw

pytestmark = pytest.mark.usefixtures("reference_only")
MISSING = object()
PACKED = {
    "gptq": GPTQ | {"desc_act": True, "checkpoint_format": "gptq", "meta": {"quantizer": ["a"]}},
    "awq": AWQ | {"modules_to_not_convert": ["lm_head"]},
    "fp8": FP8 | {"weight_block_size": [32, 16]},
}
SAVED = {
    "int4": {"weights": "int4", "block": (1, 32)},
    "int8": {"weights": "int8", "activations": "int8"},
    "fp8 blocks": {"weights": "fp8", "activations": "fp8", "block": (32, 32)},
    "mxfp4": {"weights": "mxfp4"},
}


@pytest.fixture(scope="module", params=[*PACKED, *SAVED, "llama", "mixtral"])
def checkpoint(request, tmp_path_factory):
    """Its folder, its config, and if it is quantized, a model with the right values."""
    kind, folder, expected = request.param, tmp_path_factory.mktemp("checkpoint"), None
    if kind in PACKED:
        expected = write_quantized(folder, PACKED[kind])
    elif kind in SAVED:
        tw.save(expected := tw.patch(tiny(), **SAVED[kind]), folder)
    else:
        tiny(kind).save_pretrained(folder)
    return folder, json.loads((folder / "config.json").read_text()), expected


def fields_of(value, path=()):
    """The path and the value of everything within."""
    inside = (
        enumerate(value) if type(value) is list else value.items() if type(value) is dict else ()
    )
    for key, one in inside:
        yield (*path, key), one
        yield from fields_of(one, (*path, key))


def fields_to_spoil(config):
    """Those of the quantization config, or without one, the model's own."""
    section = "quantization_config"
    return [
        (path, x) for path, x in fields_of(config) if (path[0] == section) == (section in config)
    ]


def check(checkpoint, path, value):
    folder, config, expected = checkpoint
    holder = config = copy.deepcopy(config)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    if value is MISSING:
        del holder[path[-1]]
    (folder / "config.json").write_text(json.dumps(config))
    try:
        model = tw.load(folder, device="cpu")
    except ValueError as error:
        names = [[key for key in path if type(key) is str][-1]]
        if value is MISSING or value is None:  # Its default does not fit a tensor, or a sibling.
            names += [".weight", "mlp.experts", "config_groups"]
        assert any(name in str(error) for name in names), (path, value)
    else:
        assert_same_values(model, expected or stock(folder))
        if expected is None:
            assert_same_logits(model, stock(folder))


@pytest.mark.one_in(3)
def test_each_field_may_be_missing(checkpoint):
    for path, _ in fields_to_spoil(checkpoint[1]):
        check(checkpoint, path, MISSING)


@pytest.mark.one_in(3)
def test_each_field_may_be_mistyped(checkpoint):
    for path, right in fields_to_spoil(checkpoint[1]):
        for value in (None, str(right), [right], {"a": right}, 4, 4.5, True):
            if type(value) is not type(right):
                check(checkpoint, path, value)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"dtype": ["float32"]}, r"where dtype is \['float32'\]"),
        ({"rope_parameters": {"rope_theta": "1e4"}}, "where rope_theta is '1e4'"),
        ({"rope_parameters": {"rope_type": 4}}, "where rope_type is 4"),
    ],
)
def test_fields_that_transformers_does_not_check_are_named(tmp_path, fields, message):
    tiny().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **fields)
    with pytest.raises(ValueError, match=message):
        tw.load(tmp_path)
