"""What operators do with their arguments, where their schemas say too much or too little."""

from __future__ import annotations

from typing import Any, NamedTuple

from opscope.log.codes import Role

VIEW_OR_READ = 6  # never logged: it is a read if the operator made a copy, and otherwise a view
INPUTS = "*"  # every argument but those of `out=`
RETURN = "return"


class Rules(NamedTuple):
    roles: dict[str, int]
    only_if: str = ""  # a bool argument without which the roles do not apply


def _each(names: str, roles: dict[str, int], only_if: str = "") -> dict[str, Rules]:
    qualified = (name if "::" in name else f"aten::{name}" for name in names.split())
    return dict.fromkeys(qualified, Rules(roles, only_if))


_STATISTICS: dict[str, int] = {"running_mean": Role.UPDATE, "running_var": Role.UPDATE}

RULES: dict[str, Rules] = {
    **_each(
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
        {INPUTS: Role.VIEW, RETURN: Role.EMPTY},
    ),
    **_each(
        "resize_ resize_as_ _resize_output_ inductor::resize_storage_bytes_",
        {INPUTS: Role.VIEW, RETURN: Role.EMPTY},
    ),
    # These use only the shape, the type or the identity of their inputs.
    **_each(
        "zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones"
        " new_full is_same_size is_set_to is_pinned result_type record_stream _shape_as_tensor"
        " _has_compatible_shallow_copy_type _has_same_storage_numel sym_size sym_stride sym_numel"
        " sym_storage_offset view_as expand_as _unsafe_view unsafe_chunk unsafe_split"
        " unsafe_split_with_sizes broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d"
        " t_ transpose_ squeeze_ unsqueeze_ swapaxes_ swapdims_ as_strided_ detach_ set_"
        " requires_grad_ retain_grad set_data",
        {INPUTS: Role.VIEW},
    ),
    **_each("reshape_as type_as", {"self": VIEW_OR_READ, "other": Role.VIEW}),
    **_each("to", {"other": Role.VIEW}),
    # These return their input itself when there is nothing to do.
    **_each(
        "dropout feature_dropout alpha_dropout feature_alpha_dropout sum_to_size",
        {INPUTS: VIEW_OR_READ},
    ),
    **_each(
        "copy_ fill_ zero_ normal_ uniform_ random_ bernoulli_ exponential_ cauchy_ geometric_"
        " log_normal_ _foreach_copy_ _foreach_zero_",
        {"self": Role.WRITE},
    ),
    **_each(
        "batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm miopen_batch_norm",
        _STATISTICS,
        only_if="training",
    ),
    **_each("instance_norm", _STATISTICS, only_if="use_input_stats"),
    **_each(
        "batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts",
        _STATISTICS,
    ),
    # cuDNN and MIOpen take what forward reserved for backward as memory to read and write.
    **_each("_cudnn_rnn_backward miopen_rnn_backward", {"reserve": Role.UPDATE}),
    **_each("cudnn_batch_norm_backward", {"reserveSpace": Role.UPDATE}),
    **_each(
        "c10d::allreduce_ c10d::allreduce_coalesced_ c10d::broadcast_ c10d::reduce_",
        {"tensors": Role.UPDATE},
    ),
    **_each("c10d::recv_ c10d::recv_any_source_", {"tensors": Role.WRITE}),
    **_each(
        "c10d::allgather_ c10d::_allgather_base_ c10d::allgather_coalesced_ c10d::gather_"
        " c10d::allgather_into_tensor_coalesced_ c10d::reduce_scatter_ c10d::_reduce_scatter_base_"
        " c10d::reduce_scatter_tensor_coalesced_ c10d::scatter_ c10d::alltoall_"
        " c10d::alltoall_base_",
        dict.fromkeys(
            ("output", "outputs", "output_tensor", "output_tensors", "output_lists"), Role.WRITE
        ),
    ),
    **_each("c10d::barrier c10d::monitored_barrier_", {INPUTS: Role.VIEW}),
}

_known: dict[Any, tuple[list[int], list[int], int | None]] = {}


def argument_roles(schema: Any, values: list[Any]) -> list[int]:
    """The role of each argument of `schema`, in a call with these values in the schema's order."""
    # A schema with a list for a default cannot be hashed, and a library's can be defined again.
    key = (schema.name, schema.overload_name) if schema.name.startswith("aten::") else str(schema)
    declared, corrected, only_if = _known.get(key) or _known.setdefault(key, _roles(schema))
    return declared if only_if is not None and values[only_if] is False else corrected


def output_role(schema: Any) -> int:
    """The role of the new memory that the operator returns."""
    return RULES.get(schema.name, Rules({})).roles.get(RETURN, Role.OUTPUT)


def _roles(schema: Any) -> tuple[list[int], list[int], int | None]:
    roles, only_if = RULES.get(schema.name, Rules({}))
    names = [argument.name for argument in schema.arguments]
    declared = [_declared_role(argument) for argument in schema.arguments]
    corrected = [
        roles.get(argument.name, role if argument.is_out else roles.get(INPUTS, role))
        for argument, role in zip(schema.arguments, declared, strict=True)
    ]
    return declared, corrected, names.index(only_if) if only_if in names else None


def _declared_role(argument: Any) -> int:
    if argument.alias_info is None:
        return Role.READ
    if not argument.alias_info.is_write:
        return VIEW_OR_READ
    return Role.WRITE if argument.is_out else Role.UPDATE
