"""Matrix products, in floats and in exact integers."""

from typing import Any

from opstep.runtime.ops.attributes import forwards_to
from opstep.runtime.ops.declarations import PRODUCT, product_source
from opstep.runtime.ops.failures import Size, SizeMismatch, not_broadcasting
from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import check_fits, namespace
from opstep.runtime.primitives.products import centered, contract, exact_matmul, long_product, product_shape
from opstep.runtime.primitives.reductions import add_up
from opstep.runtime.values.device import Array

MATMUL = PRODUCT.but(roles={"weights": 1}, source_axis=product_source())
_GEMM = MATMUL.but(roles={"bias": 2}, source_axis=product_source("transA", "transB"))
_IN_INTEGERS = MATMUL.but(accumulates=None)


def _check_product(a: Array, b: Array) -> None:
    if not a.ndim or not b.ndim:
        raise ValueError("both operands must have a rank of at least 1")
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise SizeMismatch(
            "inner dimensions must agree", [Size(a.shape, a.ndim - 1), Size(b.shape, max(b.ndim - 2, 0))]
        )
    if a.ndim > 1 and b.ndim > 1:
        check_fits(a, product_shape(a, b))


@kernel("MatMul", MATMUL)
def matmul(a: Array, b: Array) -> Array:
    _check_product(a, b)
    return long_product(a, b)


@kernel("Gemm", _GEMM, since=29)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if b.ndim != 2:
        raise ValueError("the second factor must be a matrix")
    xp = namespace(a)
    inner = Size(a.shape, max(a.ndim - (2 if transA else 1), 0)), Size(b.shape, 1 if transB else 0)
    if a.ndim and a.shape[inner[0].axis] != b.shape[inner[1].axis]:
        raise SizeMismatch("inner dimensions must agree", inner)
    y = matmul(a.mT if transA and a.ndim > 1 else a, b.mT if transB else b)
    if alpha != 1:
        y = y * alpha
    if c is not None and beta != 0:
        if c.ndim > y.ndim or any(n not in (1, m) for n, m in zip(c.shape[::-1], y.shape[::-1], strict=False)):
            message = f"the addend must broadcast to the product's shape, {list(y.shape)}"
            raise SizeMismatch(message, not_broadcasting(c.shape, y.shape))
        y = y + (c if beta == 1 else c * beta)
    return xp.astype(y, a.dtype, copy=False)


@kernel("Gemm", _GEMM, since=7)
@forwards_to(gemm)
def gemm_of_matrices(a: Array, b: Array, c: Array | None = None, **attributes: Any) -> Array:
    if a.ndim != 2:
        raise ValueError("the first factor must be a matrix before opset 29")
    return gemm(a, b, c, **attributes)


@kernel("Einsum", PRODUCT, since=12)
def einsum(first: Array, *others: Array, equation: str) -> Array:
    equation = equation.replace(" ", "")
    terms, arrow, output = equation.partition("->")
    if arrow and "..." in terms and "..." not in output:
        # The standard sums over an ellipsis that the output leaves out, which NumPy refuses to do.
        y = contract(first, others, f"{terms}->...{output}")
        axes = tuple(range(y.ndim - len(output)))
        return add_up(y, axes).reshape(y.shape[len(axes) :]) if axes else y
    return contract(first, others, equation)


@kernel("Det", since=11)
def det(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError("the last two dimensions must be equal")
    return namespace(x).linalg.det(x)


def _by_row(values: Array | None, a: Array) -> Array | None:
    """A vector that goes with the left factor has one value for each row."""
    return values[:, None] if values is not None and values.ndim == 1 and a.ndim > 1 else values


@kernel("MatMulInteger", _IN_INTEGERS, since=10)
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    _check_product(a, b)
    (a, a_bound), (b, b_bound) = centered(a, _by_row(a_zero, a)), centered(b, b_zero)
    return exact_matmul(a, b, a_bound, b_bound)


def requantize(total: Array, a_scale: Array, b_scale: Array, y_scale: Array, y_zero: Array) -> Array:
    """An int32 sum of products, brought to the output's scale, zero point and type."""
    xp = namespace(total)
    a_scale, b_scale, y_scale, zero, y = (xp.astype(v, xp.float32) for v in (a_scale, b_scale, y_scale, y_zero, total))
    limits = xp.iinfo(y_zero.dtype)
    return xp.astype(xp.clip(xp.round(y * (a_scale * b_scale / y_scale)) + zero, limits.min, limits.max), y_zero.dtype)


@kernel(
    "QLinearMatMul",
    _IN_INTEGERS.but(quantizes=True, roles={"weights": 3, "scale": 6, "zero_point": 7}),
    since=10,
    raw=True,
)
def qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, y_scale: Array, y_zero: Array
) -> Array:
    xp = namespace(a)
    if not all(v.dtype in (xp.int8, xp.uint8) for v in (a, b, y_zero)):
        raise NotImplementedError("operands other than int8 and uint8 are not implemented")
    return requantize(matmul_integer(a, b, a_zero, b_zero), _by_row(a_scale, a), b_scale, y_scale, y_zero)
