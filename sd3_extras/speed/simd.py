"""Vectors of float32 for numba that stay in registers, which its arrays never do.

A vector is any number of pieces of 16 lanes, and LLVM fits a piece to the CPU's own registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

FLOAT = ir.FloatType()
PIECE = ir.VectorType(FLOAT, 16)
ZEROS = PIECE(None)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"Vector({lanes})")
        self.pieces = lanes // PIECE.count


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.ArrayType(PIECE, vector.pieces))


def addresses(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, vector: Vector) -> list[Any]:
    data = context.make_array(array_type)(context, builder, array).data
    start = builder.bitcast(builder.gep(data, [offset]), PIECE.as_pointer())
    return [builder.gep(start, [offset.type(i)]) for i in range(vector.pieces)]


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.pack_array(builder, [ZEROS] * signature.return_type.pieces)

    return Vector(lanes.literal_value)(lanes), generate


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """`array.flat[offset : offset + lanes]`, unchecked, of a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = addresses(context, builder, array, values[0], values[1], signature.return_type)
        return cgutils.pack_array(builder, [builder.load(place, align=4) for place in places])

    return Vector(lanes.literal_value)(array, types.intp, lanes), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        places = addresses(context, builder, array, values[0], values[1], vector)
        for piece, place in zip(cgutils.unpack_tuple(builder, values[2]), places, strict=True):
            builder.store(piece, place, align=4)

    return types.void(array, types.intp, vector), generate


def multiply_add(builder: Any, total: Any, left: Any, right: Any) -> Any:
    return builder.fadd(total, builder.fmul(left, right, flags=["contract"]), flags=["contract"])


@intrinsic
def add_multiple(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """`total + factor * vector`"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        in_first_lane = builder.insert_element(ZEROS, values[1], ir.IntType(32)(0))
        in_all_lanes = builder.shuffle_vector(in_first_lane, ZEROS, ir.VectorType(ir.IntType(32), PIECE.count)(None))
        pairs = zip(cgutils.unpack_tuple(builder, values[0]), cgutils.unpack_tuple(builder, values[2]), strict=True)
        return cgutils.pack_array(builder, [multiply_add(builder, old, in_all_lanes, piece) for old, piece in pairs])

    return vector(vector, types.float32, vector), generate


@intrinsic
def relu(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pieces = cgutils.unpack_tuple(builder, values[0])
        clipped = [builder.select(builder.fcmp_ordered("<", piece, ZEROS), ZEROS, piece) for piece in pieces]
        return cgutils.pack_array(builder, clipped)

    return vector(vector), generate


@intrinsic
def dot(_: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = ZEROS
        for left, right in zip(*(cgutils.unpack_tuple(builder, value) for value in values), strict=True):
            total = multiply_add(builder, total, left, right)
        kind = ir.FunctionType(FLOAT, [FLOAT, PIECE])
        sum_lanes = cgutils.get_or_insert_function(builder.module, kind, "llvm.vector.reduce.fadd.v16f32")
        return builder.call(sum_lanes, [FLOAT(0), total], fastmath=["reassoc"])

    return types.float32(first, first), generate


@intrinsic
def positive_lanes(_: Any, vector: Any) -> Any:
    """A bit for each of up to 64 lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.IntType(64)(0)
        for i, piece in enumerate(cgutils.unpack_tuple(builder, values[0])):
            own = builder.bitcast(builder.fcmp_ordered(">", piece, ZEROS), ir.IntType(PIECE.count))
            bits = builder.or_(bits, builder.shl(builder.zext(own, bits.type), bits.type(i * PIECE.count)))
        return bits

    return types.int64(vector), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(1))

    return bits(bits), generate
