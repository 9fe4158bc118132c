"""What the commands do with a mapping onto a Tenstorrent mesh."""

from typing import TYPE_CHECKING, Any, TypeGuard

from tilewright.api.plan import Plan
from tilewright.cli import options as o
from tilewright.errors import InputError
from tilewright.report.units import duration

if TYPE_CHECKING:
    from tilewright.api.mesh_plan import MeshPlan
    from tilewright.bench.mesh import MeshOutcome


def is_mapping(plan: Plan) -> "TypeGuard[MeshPlan]":
    return hasattr(plan, "epochs")


def why(plan: Plan, name: str, as_json: bool) -> None:
    if not is_mapping(plan):
        raise InputError(
            "--why applies to a model on a Tenstorrent machine, or a matmul there with --set policy=optimal"
        )
    if as_json:
        o.print_json({"why": plan._why(name)})
    else:
        print(plan._why(name))


def _show(plan: "MeshPlan", outcome: "MeshOutcome", as_json: bool) -> None:
    from tilewright.report.mesh.text import missed_target

    if as_json:
        o.print_json(outcome)
        return
    print(plan.explain().splitlines()[0], *missed_target(plan._mapping), sep="\n")
    if outcome.error is None:
        print(outcome.reference)
    else:
        print(f"{'check':<12}passed, with a relative error of {outcome.error:.1e} against {outcome.reference}")
        if plan._why_cpu:
            print(f"{'values':<12}from the CPU, not the printed kernels: {plan._why_cpu}")
    print(f"{'predicted':<12}{duration(outcome.predicted_seconds)}")
    print(
        f"{'simulated':<12}{duration(outcome.simulated_seconds)}, {outcome.simulated_inputs_per_second:,.0f} inputs/s"
    )
    for number, bottleneck in enumerate(outcome.bottlenecks):
        print(f"{f'epoch {number}':<12}bound by {bottleneck}")


def run_model(model: Any, inputs: dict[str, Any], as_json: bool) -> None:
    from tilewright.bench.mesh import rehearse_model

    outcome = rehearse_model(model, inputs)
    _show(model.plan, outcome, as_json)


def run_product(plan: "MeshPlan", as_json: bool) -> None:
    from tilewright.bench.mesh import rehearse_product

    _show(plan, rehearse_product(plan), as_json)
