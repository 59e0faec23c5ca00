"""Bad input gets an error that names the argument, before anything is written."""

import pytest
import torch

import tilewright as tw

X, W = torch.ones(4, 8), torch.ones(6, 8)
BYTES = torch.zeros(1 << 20, dtype=torch.uint8)
CASES = [
    ({"x": [[1.0]]}, TypeError, "x must be a dense tensor, got list"),
    ({"x": X.to_sparse()}, TypeError, "x must be a dense tensor, got torch.sparse_coo"),
    ({"x": X[:, :7]}, ValueError, r"x is \[4, 7\] and weight is \[6, 8\]: want"),
    ({"x": torch.tensor(1.0)}, ValueError, r"x is \[\]"),
    ({"weight": W[None]}, ValueError, r"weight is \[1, 6, 8\]"),
    ({"x": X.double()}, TypeError, "x is torch.float64: want one of float16, bfloat16, float32"),
    ({"weight": W.half()}, TypeError, "weight is torch.float16: want torch.float32, as x is"),
    ({"weight": W.to("meta")}, ValueError, "weight is on meta: want cpu"),
    ({"bias": torch.ones(5)}, ValueError, r"bias is \[5\]: want a shape that broadcasts"),
    ({"bias": 1.0}, TypeError, "bias must be a dense tensor, got float"),
    ({"gate": "silu", "weight": W[:5]}, ValueError, "weight has 5 rows: with a gate, want an even"),
    (
        {"gate": "silu", "bias": torch.ones(3)},
        ValueError,
        r"bias is \[3\]: with a gate, want \[6\]",
    ),
    ({"gate": "swish"}, ValueError, "gate must be one of 'relu'.*got 'swish'"),
    ({"gate": lambda g: g}, TypeError, "gate must take 2 tensors"),
    ({"epilogue": 3}, TypeError, "epilogue must be one of"),
    ({"epilogue": lambda x: 1.0}, TypeError, "epilogue must return one tensor"),
    ({"epilogue": lambda x, r: x}, TypeError, "epilogue must take 1 tensors"),
    ({"aux": (X,)}, ValueError, "aux needs an epilogue function"),
    ({"aux": X, "epilogue": torch.add}, TypeError, "aux must be a tuple"),
    ({"aux": (2,), "epilogue": torch.add}, TypeError, r"aux\[0\] must be a dense tensor"),
    ({"aux": (X,), "epilogue": torch.add}, ValueError, r"aux\[0\] is \[4, 8\].*\[4, 6\]"),
    (
        {"aux": (torch.ones(1) * 1j,), "epilogue": torch.add},
        TypeError,
        r"aux\[0\] is torch.complex",
    ),
    ({"out": torch.ones(6, 4)}, ValueError, r"out is \[6, 4\]: want the result's shape, \[4, 6\]"),
    (
        {"out": torch.ones(6).expand(4, 6)},
        ValueError,
        r"out has shape \[4, 6\] and strides \[0, 1\]",
    ),
    ({"out_dtype": torch.half}, TypeError, "out is torch.float32: want out_dtype"),
    ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
    ({"out": None, "accumulate": True}, ValueError, "accumulate=True needs an out"),
    ({"weight": W.clone().requires_grad_()}, ValueError, "out is given while a tensor requires"),
    ({"schedule": "stream-k"}, TypeError, "schedule must be tw.StreamK"),
    ({"tile": (64, 64)}, TypeError, "tile must be three ints"),
    ({"tile": (64, 48, 0)}, ValueError, r"tile \(64, 48, 0\) cannot run on cpu: for 'portable'"),
    ({"pipeline": "ampere"}, ValueError, "pipeline must be 'portable', 'hopper' or None"),
    ({"pipeline": "hopper"}, ValueError, "pipeline='hopper' cannot run: it needs an sm_90 GPU"),
    ({"workspace": X}, TypeError, "workspace must be a uint8 tensor, got torch.float32"),
    ({"workspace": BYTES[1:]}, ValueError, "workspace .* aligned to 16 bytes"),
    ({"workspace": BYTES.to("meta")}, ValueError, "workspace is on meta"),
    ({"workspace": BYTES, "bias": BYTES[:24].view(torch.float32)}, ValueError, "workspace shares"),
]


@pytest.mark.parametrize("arguments, error, message", CASES)
def test_linear_refuses(arguments, error, message, ran):
    out = torch.full((4, 3 if arguments.get("gate") else 6), 7.0)
    with pytest.raises(error, match=message):
        tw.linear(**{"x": X, "weight": W, "out": out} | arguments)
    assert not ran and (out == 7).all()


@pytest.mark.parametrize("a, b", [((8,), (8, 3)), ((4, 8), (7, 3)), ((2, 4, 8), (3, 8, 3))])
def test_gemm_refuses_shapes_that_do_not_fit(a, b):
    with pytest.raises(ValueError, match=r"a is \[.*\] and b is \[.*\]: want \[\.\.\., M, K\]"):
        tw.gemm(torch.ones(a), torch.ones(b))


def test_schedules_refuse_bad_counts():
    with pytest.raises(ValueError, match="splits must be a positive int, got 0"):
        tw.SplitK(0)
    with pytest.raises(TypeError, match=r"workers must be a positive int, got 2\.5"):
        tw.StreamK(2.5)


def test_plan_refuses_what_it_cannot_plan():
    huge = torch.empty(2**31, 8, device="meta")
    with pytest.raises(TypeError, match=r"op must be .*tw\.gemm or .*tw\.linear"):
        tw.plan(torch.matmul, X, W)
    with pytest.raises(ValueError, match=r"target must be one of h100.*got 'h9'"):
        tw.plan(tw.linear, X, W, target="h9")
    with pytest.raises(ValueError, match="target is None and the tensors are on meta"):
        tw.plan(tw.linear, huge, huge)
    with pytest.raises(ValueError, match="must be at most 2146435072"):
        tw.plan(tw.linear, huge, huge[:8], target="h100")
