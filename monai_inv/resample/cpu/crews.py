"""Kernels whose tasks a crew of threads shares out among itself, without returning to Python in between."""

import types as python_types
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from monai_inv.resample.cpu.jit import kernel, routine

# A crew is an int64 array: the next task and the last plus one; how many are taken at once; how many threads have
# joined and may; whether one failed; and to start an OpenMP team, the address of `GOMP_parallel` and the team's size.
NEXT, STOP, HANDFUL, JOINED, MEMBERS, FAILED, START_TEAM, TEAM_SIZE = range(8)
_NUMBER, _WORD = ir.IntType(64), ir.IntType(32)


def shared_kernel(function: Callable) -> Any:
    """Compile `function(first_task, stop_task, member, *arguments)` as `kernel(crew, arguments)`, for `share_out`.

    `member` numbers the thread from 0, so that it can pick its own scratch.
    """
    body = routine(function)

    @intrinsic
    def work_through(context: Any, crew: Any, arguments: Any) -> Any:
        signature = body.typingctx.resolve_function_type(types.Dispatcher(body), (*[types.int64] * 3, *arguments), {})
        compiled = body.overloads[signature.args]

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            numbers = context.make_array(crew)(context, builder, values[0]).data
            parcel = cgutils.make_anonymous_struct(builder, [numbers, values[1]])
            address = builder.bitcast(cgutils.alloca_once_value(builder, parcel), cgutils.voidptr_t)
            member = _member_function(context, builder.module, compiled, parcel.type)
            start, size = (builder.load(builder.gep(numbers, [_NUMBER(at)])) for at in (START_TEAM, TEAM_SIZE))
            with builder.if_else(cgutils.is_null(builder, start)) as (alone, as_a_team):
                with alone:
                    builder.call(member, [address])
                with as_a_team:
                    kind = ir.FunctionType(ir.VoidType(), [member.type, cgutils.voidptr_t, _WORD, _WORD])
                    start = builder.inttoptr(start, kind.as_pointer())
                    builder.call(start, [member, address, builder.trunc(size, _WORD), _WORD(0)])
            return context.get_dummy_value()

        return types.none(crew, arguments), generate

    # Numba cannot cache a closure, so each kernel gets the same code with globals of its own.
    entry = python_types.FunctionType(_enter.__code__, {"__name__": __name__, "work_through": work_through})
    entry.__qualname__ = f"{function.__module__.rpartition('.')[2]}{function.__name__}"
    return kernel(entry)


def _enter(crew: Any, arguments: tuple) -> None:
    work_through(crew, arguments)  # type: ignore[name-defined]  # noqa: F821


def _member_function(context: Any, module: Any, compiled: Any, parcel: Any) -> Any:
    """What each thread runs: it joins, and takes handfuls of tasks until there are none."""
    member = ir.Function(module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]), "member")
    member.linkage = "internal"
    entry, take, work, done = (member.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(entry)
    numbers, arguments = cgutils.unpack_tuple(
        builder, builder.load(builder.bitcast(member.args[0], parcel.as_pointer()))
    )

    def field(index: int) -> Any:
        return builder.gep(numbers, [_NUMBER(index)])

    number = builder.atomic_rmw("add", field(JOINED), _NUMBER(1), "monotonic")
    stop, handful, members = (builder.load(field(index)) for index in (STOP, HANDFUL, MEMBERS))
    builder.cbranch(builder.icmp_signed("<", number, members), take, done)

    builder.position_at_end(take)
    first = builder.atomic_rmw("add", field(NEXT), handful, "monotonic")
    builder.cbranch(builder.icmp_signed("<", first, stop), work, done)

    builder.position_at_end(work)
    end = builder.add(first, handful)
    values = [first, builder.select(builder.icmp_signed("<", end, stop), end, stop), number]
    values += cgutils.unpack_tuple(builder, arguments)
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    with builder.if_then(status.is_error):
        builder.store(_NUMBER(1), field(FAILED))
    builder.branch(take)

    builder.position_at_end(done)
    builder.ret_void()
    return member
