"""Gives Numba pointers and vectors, so that a kernel can say what stays in registers.

A vector is as wide as two of the CPU's registers, which keeps two of its units busy.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# NUMBA_CPU_FEATURES may ask for the code of another CPU.
_ASKED = numba.config.CPU_FEATURES
_FEATURES = (binding.get_host_cpu_features().flatten() if _ASKED is None else _ASKED).split(",")
LANES = 32 if "+avx512bw" in _FEATURES else 16 if "+avx2" in _FEATURES else 8
MULTIPLIES_BYTES = "+avx2" in _FEATURES
HAS_AMX = "+amx-int8" in _FEATURES
_HAS_VNNI = ("+avx512vnni" if LANES == 32 else "+avxvnni") in _FEATURES
# Adding this to a float leaves the nearest integer in its low bits.
ROUNDING_SHIFT = 1.5 * 2**23
_INT = ir.IntType(32)


class Pointer(types.CPointer):
    """Points to numbers or vectors. Adding to it moves it, and a null one is false."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


register_model(Pointer)(models.PointerModel)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        lane = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(lane, LANES))


Floats, Ints, Bytes = Pointer(types.float32), Pointer(types.int32), Pointer(types.uint8)
FloatVector, IntVector = Vector(types.float32), Vector(types.int32)


def _instruction(result: Any) -> Callable[[Any], Any]:
    """Make a function of kernels from `write(builder, *values)`, which writes its LLVM code.

    `result` is its type, or a function of its arguments' types that gives it.
    """

    def register(write: Any) -> Any:
        @type_callable(write)
        def _(_context: Any) -> Any:
            def typer(a: Any, b: Any = None, c: Any = None) -> Any:
                return result if isinstance(result, types.Type) else result(a)

            return typer

        def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            value = write(builder, *values)
            return context.get_dummy_value() if value is None else value

        lower_builtin(write, types.VarArg(types.Any))(lower)
        return write

    return register


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _pick(builder: Any, first: Any, lanes: Any, second: Any = None) -> Any:
    places = ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, first if second is None else second, places)


def _repeat(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    return _pick(builder, builder.insert_element(empty, value, _INT(0)), [0] * LANES)


def _floats(builder: Any, value: Any) -> Any:
    """Return a vector as it is, and a number as a vector of float32."""
    if isinstance(value.type, ir.VectorType):
        return value
    convert = builder.sitofp if isinstance(value.type, ir.IntType) else builder.fptrunc
    return _repeat(builder, convert(value, ir.FloatType()))


def _add_operator(method: str, *operators: Any) -> None:
    def typer(a: Any, b: Any) -> Any:
        return FloatVector if FloatVector in (a, b) else None

    def lower(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return getattr(builder, method)(*(_floats(builder, v) for v in values), flags=["contract"])

    for each in operators:
        type_callable(each)(lambda _: typer)
        lower_builtin(each, Vector, types.Any)(lower)
        lower_builtin(each, types.Number, Vector)(lower)


_add_operator("fadd", operator.add, operator.iadd)
_add_operator("fsub", operator.sub)
_add_operator("fmul", operator.mul)
_add_operator("fdiv", operator.truediv)
type_callable(operator.add)(lambda _: lambda a, b: a if isinstance(a, Pointer) else None)
type_callable(bool)(lambda _: lambda a: types.boolean if isinstance(a, Pointer) else None)


@lower_builtin(operator.add, Pointer, types.Integer)
def _move(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
    return builder.gep(values[0], values[1:])


@lower_builtin(bool, Pointer)
def _is_given(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


@intrinsic
def registers(_typing: Any, first: Any, count: Any) -> Any:
    """Return room for a constant count of values, each equal to `first`."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def lower(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        room = cgutils.alloca_once(builder, values[0].type, count.literal_value)
        for number in range(count.literal_value):
            builder.store(values[0], builder.gep(room, [_INT(number)]))
        return room

    return Pointer(first)(first, count), lower


@_instruction(Ints)
def as_ints(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, _INT.as_pointer())


@_instruction(types.boolean)
def call_slot(builder: Any, slots: Any, offset: Any) -> Any:
    """Call the kernel whose address lies at that byte, before its arguments, unless it is null."""
    slot = builder.gep(builder.bitcast(slots, cgutils.voidptr_t), [offset])
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]).as_pointer()
    function = builder.load(builder.bitcast(slot, kind.as_pointer()))
    with builder.if_then(is_given := cgutils.is_not_null(builder, function)):
        builder.call(function, [builder.gep(slot, [_INT(8)])])
    return is_given


@_instruction(FloatVector)
def full(builder: Any, value: Any) -> Any:
    return _floats(builder, value)


@_instruction(IntVector)
def full_ints(builder: Any, value: Any) -> Any:
    return _repeat(builder, builder.trunc(value, _INT))


def _access(builder: Any, pointer: Any, left: Any, whole: Any, part: Any) -> None:
    """Write `whole(place)` for a whole vector, or `part(place, lanes)` if fewer are left."""
    place = builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer())
    if left is None:
        return whole(place)
    with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), True) as (yes, no):
        with yes:
            whole(place)
        with no:  # a masked access is slow on some CPUs
            numbers = ir.Constant(ir.VectorType(_INT, LANES), list(range(LANES)))
            part(place, builder.icmp_signed("<", numbers, full_ints(builder, left)))


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


@_instruction(lambda pointer: Vector(pointer.dtype))
def load(builder: Any, pointer: Any, left: Any = None) -> Any:
    """Read a vector. With `left`, read no more values than that, and give zeros for the rest."""
    slot = cgutils.alloca_once(builder, kind := ir.VectorType(pointer.type.pointee, LANES))

    def part(place: Any, lanes: Any) -> None:
        name = f"llvm.masked.load.{_suffix(kind)}.p0"
        builder.store(_call(builder, name, kind, place, _INT(1), lanes, kind(None)), slot)

    _access(builder, pointer, left, lambda at: builder.store(builder.load(at, align=1), slot), part)
    return builder.load(slot)


@_instruction(types.none)
def store(builder: Any, pointer: Any, vector: Any, left: Any = None) -> None:
    """Write a vector, or its first `left` values. Into bytes, floats are rounded."""
    if (lane := pointer.type.pointee) != vector.type.element:
        shifted = builder.fadd(vector, vector.type([ROUNDING_SHIFT] * LANES))
        words = builder.bitcast(shifted, ir.VectorType(_INT, LANES))
        vector = builder.trunc(words, ir.VectorType(lane, LANES))

    def part(place: Any, lanes: Any) -> None:
        name = f"llvm.masked.store.{_suffix(vector.type)}.p0"
        _call(builder, name, ir.VoidType(), vector, place, _INT(1), lanes)

    _access(builder, pointer, left, lambda place: builder.store(vector, place, align=1), part)


@_instruction(FloatVector)
def load_bfloat16(builder: Any, pointer: Any) -> Any:
    """Read a vector of bfloat16, from half as many floats' room."""
    halves = load(builder, builder.bitcast(pointer, ir.IntType(16).as_pointer()))
    words = builder.zext(halves, ir.VectorType(_INT, LANES))
    words = builder.shl(words, _repeat(builder, _INT(16)))
    return builder.bitcast(words, ir.VectorType(ir.FloatType(), LANES))


@_instruction(types.none)
def prefetch(builder: Any, pointer: Any) -> None:
    place = builder.bitcast(pointer, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _INT(0), _INT(3), _INT(1))


@_instruction(FloatVector)
def where_less(builder: Any, pair: Any, yes: Any, no: Any) -> Any:
    """Pick `yes` in each lane where the pair's first is less than its second, which NaN is not."""
    a, b, yes, no = (_floats(builder, v) for v in (*cgutils.unpack_tuple(builder, pair), yes, no))
    return builder.select(builder.fcmp_ordered("<", a, b), yes, no)


@_instruction(FloatVector)
def to_floats(builder: Any, vector: Any) -> Any:
    """Convert int32 or unsigned bytes. Floats stay as they are."""
    kind = ir.VectorType(ir.FloatType(), LANES)
    if vector.type == kind:
        return vector
    return builder.sitofp(builder.zext(vector, ir.VectorType(_INT, LANES)), kind)


@_instruction(FloatVector)
def power_of_two(builder: Any, shifted: Any) -> Any:
    """Return 2 to the power of the integer in the low bits of each float."""
    bits = builder.bitcast(shifted, ir.VectorType(_INT, LANES))
    bits = builder.shl(builder.add(bits, _repeat(builder, _INT(127))), _repeat(builder, _INT(23)))
    return builder.bitcast(bits, shifted.type)


def _fold(builder: Any, vector: Any, join: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        vector = join(*(_pick(builder, vector, range(at, at + half)) for at in (0, half)))
    return builder.extract_element(vector, _INT(0))


@_instruction(types.float32)
def total(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, builder.fadd)


@_instruction(types.float32)
def highest(builder: Any, vector: Any) -> Any:
    return _fold(
        builder, vector, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )


@_instruction(IntVector)
def add_products(builder: Any, sums: Any, codes: Any, weights: Any) -> Any:
    """Add four products of an unsigned and a signed byte to each lane. It needs AVX2."""
    half, halves = LANES // 2, []
    ints, shorts = ir.VectorType(_INT, half), ir.VectorType(ir.IntType(16), LANES)
    name = "llvm.x86.avx512.{}.512" if LANES == 32 else "llvm.x86.avx2.{}"
    by_bytes, by_shorts = ("pmaddubs.w", "pmaddw.d") if LANES == 32 else ("pmadd.ub.sw", "pmadd.wd")
    for at in (0, half):
        own, *factors = (_pick(builder, v, range(at, at + half)) for v in (sums, codes, weights))
        if _HAS_VNNI:
            own = _call(builder, f"llvm.x86.avx512.vpdpbusd.{16 * LANES}", ints, own, *factors)
        else:
            factors = [builder.bitcast(v, ir.VectorType(ir.IntType(8), 2 * LANES)) for v in factors]
            pairs = _call(builder, name.format(by_bytes), shorts, *factors)
            fours = _call(builder, name.format(by_shorts), ints, pairs, shorts([1] * LANES))
            own = builder.add(own, fours)
        halves.append(own)
    return _pick(builder, halves[0], range(LANES), halves[1])
