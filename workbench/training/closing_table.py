"""The table that a finished run prints."""

import statistics

from workbench._table import table
from workbench.sparsity.report import LayerReport, Report
from workbench.tracking.run import Run


def closing_table(run: Run, wandb: str) -> str:
    summary, history = run.summary, run.history
    metrics, environment = summary["metrics"], summary["environment"]
    layers = Report({name: LayerReport(**record) for name, record in summary["layers"].items()})

    def both(name: str, form: str) -> str:
        return f"{metrics[f'eval/{name}']:{form}} validation, {metrics[f'test/{name}']:{form}} test"

    def typical(name: str) -> float:
        return statistics.median(row[f"speed/{name}"] for row in history)

    unit = "tokens" if "speed/tokens_per_s" in metrics else "samples"
    speed = f"{typical(f'{unit}_per_s'):,.0f} {unit}/s, {typical('step_ms'):.1f} ms a step"
    versus = "not timed"
    if "speed/vs_dense" in metrics:
        machine = environment.get("gpu") or "{threads} threads, {processor}".format(**environment)
        setting = f"{machine}, {environment['precision']}"
        versus = f"{metrics['speed/vs_dense']:.2f}x the dense model's speed ({setting})"
    rows = [
        ("accuracy", both("accuracy", ".2%")),
        ("loss", both("loss", ".4f")),
        ("throughput", speed),
        ("vs dense", versus),
        *(("shrunk", _shrunk(row)) for row in history if "shrink/difference" in row),
        ("run", str(run.path)),
        ("W&B", wandb),
    ]
    return f"\n{layers}\n\n{table(rows)}"


def _shrunk(row: dict[str, float]) -> str:
    def both(name: str, form: str) -> str:
        return " -> ".join(f"{row[f'shrink/{name}_{when}']:{form}}" for when in ("before", "after"))

    sizes, times = both("parameters", ","), both("latency_ms", ".3g")
    return f"at step {row['step']}: {sizes} parameters, {times} ms a forward pass"
