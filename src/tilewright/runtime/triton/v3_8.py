"""`inline_asm`: one block of PTX for each thread, with all of a tensor's registers as operands.

It is all that differs for the Hopper kernels between Triton's releases. Gluon has it from 3.9 on.
For 3.8 it is built here on the elementwise kind, with all of a thread's elements in one pack.
"""

import re
from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import _unwrap_if_constexpr, builtin


def _rank(kind: Any) -> int:
    return len(kind.shape) if kind.is_block() else 0


def _as_pack(value: gl.tensor, pack: Any, bases: Any, semantic: Any) -> tuple[gl.tensor, list[int]]:
    """`value` in the shape of the `pack`, and which of a thread's registers are then its own.

    `bases` say how far each bit of a register's number moves along the pack's dimensions.
    """
    registers = range(1 << len(bases))
    if _rank(value.type) == _rank(pack):
        return value, list(registers)
    if not value.shape:
        return semantic.splat(value, pack.shape, pack.layout), [0]
    along_row = sum(1 << bit for bit, base in enumerate(bases) if base[1])
    repeated = semantic.broadcast_impl_shape(semantic.expand_dims(value, 1), pack.shape)
    return repeated, [register for register in registers if not register & along_row]


def _by_carry(text: str, constraints: str, operands: Any, semantic: Any) -> gl.tensor:
    """A predicate that is made of tensors. It leaves their statement in the carry flag."""
    text = re.sub(r"\$(\d+)", lambda x: f"${int(x[1]) - 1}" if int(x[1]) else "made", text)
    sets = f"""{{ .reg .pred made; .reg .b32 bit; {text}
        selp.b32 bit, -1, 0, made; add.cc.u32 bit, bit, 1; }}"""
    reads = "{ .reg .b32 bit; addc.u32 bit, 0, 0; setp.ne.u32 $0, bit, 0; }"
    _as_elementwise(sets, constraints.removeprefix("=b,"), operands, _semantic=semantic)
    return _as_elementwise(reads, "=b", (), gl.int1, _semantic=semantic)


@builtin
def _as_elementwise(
    text: Any,
    constraints: Any = "",
    operands: Any = (),
    results: Any = (),
    is_pure: Any = False,
    _semantic: Any = None,
) -> Any:
    """Operands are scalars, tensors of the results' layout, or a number for each of their rows.

    Every one must fill a pack, so the smaller ones are repeated, and the text skips the repeats.
    Beside tensors no operand can be a predicate, since a pack of those would share a register.
    """
    text, constraints, results = map(_unwrap_if_constexpr, (text, constraints, results))
    single = isinstance(results, gl.base_type)
    types = [results] if single else [_unwrap_if_constexpr(result) for result in results]
    values = [_semantic.to_tensor(operand) for operand in operands]
    pack = max([gl.int32, *types, *(x.type for x in values)], key=_rank)
    if _rank(pack) and types == [gl.int1]:
        return _by_carry(text, constraints, values, _semantic)
    bases = _rank(pack) and _semantic.to_linear_layout(pack.layout, pack.shape).value.reg_bases
    packs = [_as_pack(value, pack, bases or (), _semantic) for value in values]
    size = 1 << len(bases or ())
    given = [kind for kind in constraints.split(",") if kind]
    if types:
        kinds, numbers = given[: size * len(types)], list(range(size * len(types)))
    else:  # It must have a result.
        kinds, numbers = ["=r"] * size, []
    for _, registers in packs:
        own = dict(zip(registers, given[len(numbers) :], strict=False))
        numbers += [len(kinds) + register for register in registers]
        kinds += [own.get(register, own[0]) for register in range(size)]
    outputs = types or [pack.with_element_ty(gl.int32) if pack.is_block() else gl.int32]
    call = _semantic.builder.create_inline_asm(
        re.sub(r"\$(\d+)", lambda match: f"${numbers[int(match[1])]}", text),
        ",".join(kinds + given[len(numbers) :]),
        [value.handle for value, _ in packs],
        [output.to_ir(_semantic.builder) for output in outputs],
        _unwrap_if_constexpr(is_pure),
        size,
    )
    made = tuple(gl.tensor(call.get_result(i), kind) for i, kind in enumerate(types))
    return made[0] if single else made


inline_asm = getattr(gl, "inline_asm", _as_elementwise)
