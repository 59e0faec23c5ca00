"""`tilewright bench` beside its peers. Small modules with the same calls stand in for them."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU, needs_gpu, needs_hopper
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app, bench_attention, bench_linear, bench_moe, layers, timing
from tilewright.cli.peers import entry

FP8 = "--weights fp8 --activations fp8"
BLOCKS = f"{FP8} --block 128x128"
PACKAGES = ("deep_gemm", "humming", "vllm", "triton_kernels", "flash_attn_interface")
on_cpu = pytest.mark.skipif(GPU, reason="a stand-in cannot be captured in a graph")


def bench(words):
    return CliRunner().invoke(app, ["bench", *words.split()])


def report_of(words):
    result = bench(f"{words} --json -")
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout), result.stderr


@pytest.fixture(autouse=True)
def brief(monkeypatch, reference_only):
    """Short races, and only the peers that a test installs."""

    def race(runs, calls, device):
        return timing.race(runs, calls, device, rounds=1, round_ms=0)

    for subject in (bench_linear, bench_moe, bench_attention):
        monkeypatch.setattr(subject, "race", race)
    monkeypatch.setattr(bench_linear, "host_us", lambda runs, _: dict.fromkeys(runs, 1.0))
    for name in PACKAGES:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def install(monkeypatch):
    monkeypatch.setattr(entry, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    return lambda name, **contents: monkeypatch.setitem(
        sys.modules, name, SimpleNamespace(**contents)
    )


def value(data, scale):
    sides = (size // blocks for size, blocks in zip(data.shape[-2:], scale.shape[-2:], strict=True))
    return tw.Quantized(data, scale, block=tuple(sides)).dequantize(torch.float32)


def scaled_mm(a, b, scale_a, scale_b, out_dtype):
    assert a.stride(1) == b.stride(0) == scale_a.stride(0) == 1
    return (value(a, scale_a) @ value(b, scale_b)).to(out_dtype)


def deep_gemm(change=lambda y: y):
    return {
        "get_mn_major_tma_aligned_tensor": lambda scale: scale,
        "fp8_gemm_nt": lambda a, b, out: out.copy_(change(value(*a) @ value(*b).T)),
    }


def attend(q, k, v, lengths, table):
    return tw.attention_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table, causal=True)


@on_cpu
@pytest.mark.parametrize("module", ["deep_gemm", "vllm.third_party.deep_gemm"])
def test_the_speed_is_also_given_over_the_fastest_peer(install, monkeypatch, module):
    install(module, **deep_gemm())
    us = {"pytorch": 8.0, "scaled_mm": 6.0, "deep_gemm": 3.0, "tilewright": 2.0}
    monkeypatch.setattr(bench_linear, "race", lambda runs, *_: {name: us[name] for name in runs})
    report, stderr = report_of(f"4x256x256 {BLOCKS}")
    (row,) = report["rows"]
    assert report["peers"] == ["scaled_mm", "deep_gemm"] and not stderr
    assert row["peers_us"] == {"scaled_mm": 6, "deep_gemm": 3} and row["fastest"] == "deep_gemm"
    assert row["speedup"] == report["speedup"] == 4
    assert row["speedup_over_fastest"] == report["speedup_over_fastest"] == 1.5
    assert "4x256x256 8.0 6.0 3.0 2.0 4.00x 1.50x" in " ".join(
        bench(f"4x256x256 {BLOCKS}").stdout.split()
    )


@on_cpu
@pytest.mark.parametrize(
    "words, peers",
    [
        ("", []),
        ("--gate silu --residual", ["inductor"]),
        ("--bias --epilogue gelu_tanh --residual", ["inductor"]),
        (f"{FP8} --prequantized", ["scaled_mm"]),
        (f"{FP8} --gate silu", ["inductor", "scaled_mm"]),
        (f"{FP8} --no-peers", []),
        (f"{BLOCKS} --prequantized", ["scaled_mm"]),
        ("--weights fp8", []),
        ("--weights int4", []),
    ],
)
def test_a_peer_that_is_absent_or_does_not_apply_goes_unmentioned(install, words, peers):
    report, stderr = report_of(f"4x256x256 {words}")
    assert report["peers"] == peers and not stderr
    assert report["rows"][0]["error"] < (0.13 if "--weights" in words else 2**-8)
    assert peers or report["speedup_over_fastest"] == report["speedup"]


@on_cpu
@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda y: 1.2 * y, "its result is off by 0.2"),
        (lambda y: y * torch.nan, "its result is off by nan"),
        (lambda y: y.missing, "AttributeError"),
    ],
)
def test_a_wrong_or_failing_peer_is_named_and_left_out(install, change, reason):
    install("deep_gemm", **deep_gemm(change))
    report, stderr = report_of(f"4x256x256 {BLOCKS}")
    assert report["peers"] == ["scaled_mm"]
    assert stderr.startswith("deep_gemm is left out of 4x256x256") and reason in stderr


@on_cpu
def test_a_peer_may_fail_on_only_some_shapes(install):
    install("deep_gemm", **deep_gemm(lambda y: y.view(4, 256)))
    lines = bench(f"3x256x256 4x256x256 {BLOCKS}").stdout.splitlines()
    assert [line.split()[3] == "-" for line in lines if "x256x256" in line] == [True, False]


@on_cpu
def test_a_broken_and_noisy_import_spares_the_json(install, monkeypatch, tmp_path):
    (tmp_path / "deep_gemm.py").write_text("print('Loading')\nimport its_missing_extension\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deep_gemm")
    report, stderr = report_of(f"4x256x256 {BLOCKS}")
    assert report["peers"] == ["scaled_mm"]
    assert "deep_gemm is left out" in stderr and "its_missing_extension" in stderr


@on_cpu
@pytest.mark.parametrize("flag, zero_points", [("", True), ("--symmetric", False)])
def test_humming_has_zero_points_when_we_do(install, flag, zero_points):
    schemes = []

    class HummingLayer(torch.nn.Module):
        def __init__(self, shape_n, shape_k, weight_config, torch_dtype):
            super().__init__()
            schemes.append(weight_config)

        def load_from_unquantized(self, weight):
            self.loaded = weight

        def transform(self):
            self.weight = self.loaded

        def forward(self, x):
            return F.linear(x, self.weight)

    install("humming.layer", HummingLayer=HummingLayer)
    assert report_of(f"4x64x256 --weights int4 {flag}")[0]["peers"] == ["humming"]
    assert schemes == [{"dtype": "int4", "group_size": 128, "has_zero_point": zero_points}]


@on_cpu
@pytest.mark.parametrize(
    "words, peers", [("", ["vllm"]), (f"{BLOCKS} --route", ["vllm"]), ("--weights int8", [])]
)
def test_vllm_gets_the_same_experts(install, words, peers):
    def fused_experts(x, w1, w2, topk_weights, topk_ids, quant_config=None):
        if quant_config:
            w1, w2 = map(value, (w1, w2), quant_config)
        return bench_moe.looped(topk_weights, topk_ids)(x, w1, w2)

    config = SimpleNamespace(fp8_w8a8_moe_quant_config=lambda w1, w2, block_shape: (w1, w2))
    install("vllm.model_executor.layers.fused_moe", fused_experts=fused_experts, config=config)
    report, stderr = report_of(f"moe 3x128x128 --experts 4 --top-k 2 {words}")
    assert report["peers"] == peers and not stderr


@on_cpu
@pytest.mark.parametrize("flag, given_ids", [("", True), ("--route", False)])
def test_triton_kernels_is_made_to_compute_our_swiglu(install, flag, given_ids):
    def routing(logits, top_k, expt_indx):
        assert (expt_indx is not None) == given_ids
        weights, ids = tw.route(logits, top_k)
        return SimpleNamespace(gate_scal=weights, ids=ids), "gather", "scatter"

    def matmul_ogs(x, w, bias, tiles, gather, scatter=None, gammas=None, fused_activation=None):
        if scatter:
            return torch.einsum("tsi,tsih,ts->th", x, w[tiles.ids].float(), gammas)
        y = torch.einsum("th,tshi->tsi", x.float(), w[tiles.ids].float()) + bias[tiles.ids]
        return F.silu(y[..., ::2]) * (y[..., 1::2] + 1)

    install("triton_kernels")
    install("triton_kernels.routing", routing=routing)
    install("triton_kernels.swiglu", swiglu_fn=None)
    records = dict.fromkeys(("FnSpecs", "FusedActivation"), lambda *fields: fields)
    install("triton_kernels.matmul_ogs", matmul_ogs=matmul_ogs, **records)
    report, stderr = report_of(f"moe 3x64x32 --experts 4 --top-k 2 {flag}")
    assert report["peers"] == ["triton_kernels"] and not stderr


@on_cpu
@pytest.mark.parametrize("words", ["", "--append", "--page-size 0 --append"])
def test_both_copies_of_flash_attention_get_our_caches(install, words):
    def with_kvcache(q, k, v, cache_seqlens, page_table, **_):
        return attend(q, k, v, cache_seqlens, page_table)

    def varlen(q, k, v, cu_seqlens_q, seqused_k, block_table, **_):
        q = torch.stack(q.split(cu_seqlens_q.diff().tolist()))
        return attend(q, k, v, seqused_k, block_table).flatten(0, 1)

    planner = {"get_scheduler_metadata": lambda *sizes, **options: None}
    install("flash_attn_interface", flash_attn_with_kvcache=with_kvcache, **planner)
    install("vllm.vllm_flash_attn.flash_attn_interface", flash_attn_varlen_func=varlen, **planner)
    report, stderr = report_of(f"attention 2x1x40 2x3x20 --heads 4 --kv-heads 2 {words}")
    assert all(list(row["peers_us"]) == ["fa3", "vllm_fa3"] for row in report["rows"])
    assert all(row["error"] < 2**-7 for row in report["rows"]) and not stderr


def test_quantized_weights_are_counted_as_stored_to_keep_them_cold(monkeypatch):
    counted = []
    monkeypatch.setattr(layers, "copies_for", lambda size, _: counted.append(size) or 1)
    for weights in (None, "fp8", "int4"):
        layers.operands((1, 8, 128), torch.bfloat16, torch.device("cpu"), (weights, None))
    assert counted == [2048, 1024, 512]


@pytest.mark.parametrize(
    "words, message",
    [
        ("--weights fp8 --block 128", "--block must be two positive sizes"),
        ("--block 128x128", "need a format in weights"),
        ("--weights int3", "weights must be one of"),
        ("--weights fp8 --symmetric", "--symmetric goes with --weights int4"),
        ("--weights fp8 --prequantized", "--prequantized goes with --activations"),
        ("--epilogue swish --residual", "epilogue must be one of"),
    ],
)
def test_bad_options_end_with_a_message(words, message):
    result = bench(f"8x8x8 {words}")
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.parametrize(
    "words, peers",
    [
        pytest.param("16x512x512 --gate silu", ["inductor"], marks=needs_gpu),
        pytest.param("16x512x512 --bias --epilogue gelu --residual", ["inductor"], marks=needs_gpu),
        pytest.param(f"16x512x512 {FP8} --prequantized", ["scaled_mm"], marks=needs_hopper),
        pytest.param(f"16x512x512 {BLOCKS} --prequantized", ["scaled_mm"], marks=needs_hopper),
        pytest.param("attention 1x256x256", ["cudnn", "fa2"], marks=needs_hopper),
    ],
)
def test_the_peers_that_come_with_pytorch_are_timed(words, peers):
    report, stderr = report_of(words)
    assert report["peers"] == peers, stderr


@needs_gpu
def test_a_peer_that_waits_for_the_gpu_is_left_out(capsys):
    y = torch.ones(4, device="cuda")
    waiting = entry.Peer("waiting", ("torch",), lambda _: lambda i: y * y[0].item())
    assert entry.admitted([waiting], "4", 1, y, y) == {}
    assert "waiting is left out" in capsys.readouterr().err and y.sum().item() == 4
