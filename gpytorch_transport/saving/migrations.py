"""Convert the records of earlier format versions to the current version."""

import math
from collections.abc import Sequence

from torch import Tensor

from .packing import Record

_GPYTORCH_MIN_NOISE = 1e-4


def migrate_records(records: list[Record], tensors: Sequence[Tensor], version: int) -> None:
    """Update, in place, the ``records`` of a file with this format ``version``."""
    if version < 3:
        for record in records:
            _migrate_record_to_version_3(record, records, tensors)


def _migrate_record_to_version_3(record: Record, records: list[Record], tensors: Sequence[Tensor]) -> None:
    state = record["state"]
    state.pop("positions", None)  # A model list assigns the seed offsets of its models on each call.
    for name in ("censor", "drop_outliers"):  # Earlier versions hold any value, of which the truth counts.
        if state.get(name) is not None:
            state[name] = bool(state[name])
    if "features" in state and "n_features_in" in state:  # The record is a fitted regressor, or a subclass.
        state["may_hold_ticks"] = True
    if record["class"] == "gpytorch.ScaleKernel" and _has_default_prior(records, record, "outputscale"):
        record["class"] = "bo.ScaleKernel"
    for name, reference in record.get("constraints", {}).items():
        constraint = records[reference["object"]]
        lower_bound = _read_lower_bound(constraint, tensors)
        if _is_default_constraint(records, record, name, constraint["class"], lower_bound):
            constraint["state"]["default_lower_bound"] = lower_bound


def _is_default_constraint(
    records: list[Record], owner: Record, name: str, class_name: str, lower_bound: float
) -> bool:
    """Infer from its class and value whether the constraint ``name`` of ``owner`` is a default.

    Versions 1 and 2 do not record that. This is the rule of the releases that wrote them.
    """
    if name == "raw_power_constraint":
        return owner["class"] == "BoxCox" and class_name == "gpytorch.Positive"
    if name not in ("raw_noise_constraint", "raw_task_noises_constraint"):
        return False
    if class_name == "gpytorch.GreaterThan":
        return math.isclose(lower_bound, _GPYTORCH_MIN_NOISE, rel_tol=1e-6)
    return class_name == "gpytorch.Interval" and _has_default_prior(records, owner, "noise")


def _has_default_prior(records: list[Record], owner: Record, name: str) -> bool:
    """Return whether the hyperparameter ``name`` has the default prior of the BoTorch surrogate."""
    entry = owner["priors"].get(f"{name}_prior")
    return entry is not None and records[entry["prior"]["object"]]["class"] == "bo.DefaultPrior"


def _read_lower_bound(constraint: Record, tensors: Sequence[Tensor]) -> float:
    value = constraint["buffers"]["lower_bound"]
    tensor = value if isinstance(value, Tensor) else tensors[value["tensor"]]  # Version 1 holds the tensor.
    return tensor.max().item()
