"""A mapping run in the simulator: its values checked, and its time set beside the prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tilewright.api.mesh_plan import MeshPlan
from tilewright.api.simulated_plan import UnsimulatedCallError
from tilewright.dtypes import EPSILON, DType
from tilewright.errors import SimulationError
from tilewright.graph.constants import value_of
from tilewright.graph.nodes import ContractionNode
from tilewright.scalar.meaning import evaluate

if TYPE_CHECKING:
    from tilewright.api.model import Model

_LIMIT = EPSILON[DType.bf16] ** 0.5  # half of the digits


@dataclass(frozen=True)
class MeshOutcome:
    """Times are a microbatch's. With no `error`, `reference` says why there was none to check against."""

    reference: str
    error: float | None
    predicted_seconds: float
    simulated_seconds: float
    simulated_inputs_per_second: float
    bottlenecks: Sequence[str]


def _check(plan: object, reference: str, error: float | None) -> None:
    limit = max(_LIMIT, plan._mapping.tolerance) if isinstance(plan, MeshPlan) else _LIMIT
    if error is not None and not error <= limit:
        raise SimulationError(f"the outputs differ from {reference} by {error:.1e}, over the limit of {limit:.1e}")


def _outcome(plan: MeshPlan, reference: str, error: float | None) -> MeshOutcome:
    _check(plan, reference, error)
    seconds, bottlenecks = plan._simulated_seconds, [timing.bottleneck for timing in plan._timed.timings]
    rate = plan._mapping.options.microbatch / seconds if seconds else 0.0
    return MeshOutcome(reference, error, plan.predicted_seconds, seconds, rate, bottlenecks)


def checked_run(model: "Model", inputs: Mapping[str, Any]) -> tuple[str, float | None]:
    """Of a model on any simulated machine: its reference and its error, or why it has none."""
    from tilewright.bench.models import PEER, peer_call, worst_error

    outputs, peer = model(**inputs), peer_call(model, inputs)
    found = (peer, None) if isinstance(peer, str) else (PEER, worst_error(outputs, peer()))
    _check(model.plan, *found)
    return found


def rehearse_model(model: "Model", inputs: Mapping[str, Any]) -> MeshOutcome:
    reference, error = checked_run(model, inputs)
    return _outcome(cast(MeshPlan, model.plan), reference, error)


def rehearse_product(plan: MeshPlan) -> MeshOutcome:
    node = cast(ContractionNode, plan._graph.nodes[0])
    a = np.random.default_rng(0).standard_normal(node.a.shape).astype(node.a.dtype.numpy)
    try:
        out = plan._simulate({"a": a})["out"]
    except UnsimulatedCallError as reason:
        return _outcome(plan, f"not checked, as {reason}", None)
    b, *sides = (value_of(view).astype(np.float64) for view in (node.b.swap(), *node.operands))
    expected = evaluate(node.expr, a.astype(np.float64) @ b, sides)
    difference = out.astype(np.float64) - expected
    return _outcome(plan, "float64", float(np.linalg.norm(difference) / (np.linalg.norm(expected) or 1)))
