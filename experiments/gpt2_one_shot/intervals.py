"""Ratios of perplexity between the study's runs, with 95% intervals over the test windows.

The study has one seed, so its own table has no intervals. Run this after it, from the same folder.
"""

import functools
import math
from pathlib import Path

import torch
from scipy import stats
from torch.nn.functional import cross_entropy

import workbench as wb

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PAIRS = {  # pattern, and the two sides as (method, allocation)
    "ALPS / SparseGPT, 2:4": ("2:4", ("ALPS", "uniform"), ("SparseGPT", "uniform")),
    "SparseGPT / Wanda, 2:4": ("2:4", ("SparseGPT", "uniform"), ("Wanda", "uniform")),
    "RIA / Wanda, 2:4": ("2:4", ("RIA", "uniform"), ("Wanda", "uniform")),
    "SparseGPT / Wanda, 70%": ("unstructured", ("SparseGPT", "uniform"), ("Wanda", "uniform")),
    "RIA / Wanda, 70%": ("unstructured", ("RIA", "uniform"), ("Wanda", "uniform")),
    "OWL / uniform, Wanda": ("unstructured", ("Wanda", "owl"), ("Wanda", "uniform")),
    "OWL / uniform, SparseGPT": ("unstructured", ("SparseGPT", "owl"), ("SparseGPT", "uniform")),
}


def find(*wanted: str) -> wb.Run:
    for path in Path("runs/gpt2_one_shot").glob("*/config.yaml"):
        config = (run := wb.load_run(path.parent)).config
        method = config["method"]["_target_"].rpartition(".")[2]
        if (config["model"]["name"], config["pattern"], method, config["allocation"]) == wanted:
            return run
    raise SystemExit(f"runs/gpt2_one_shot has no run of {', '.join(wanted)}. Run the study first.")


@functools.cache
@torch.no_grad()
def window_losses(*wanted: str) -> list[float]:
    run = find(*wanted)
    data = wb.data.TextFiles(**{k: v for k, v in run.config["data"].items() if k != "_target_"})
    model = run.model().eval()
    losses = [cross_entropy(model(x).logits[0], y[0]).item() for x, y in data.batches("test", 1)]
    if not math.isclose(
        sum(losses) / len(losses), run.summary["metrics"]["test/loss"], rel_tol=1e-3
    ):
        raise SystemExit(f"{run.path} does not give the test loss that it logged.")
    return losses


def ratio(model: str, pattern: str, *sides: tuple[str, str]) -> str:
    test = stats.ttest_rel(*(window_losses(model, pattern, *side) for side in sides))
    low, high = test.confidence_interval(0.95)
    return f"{math.exp((low + high) / 2):.2f} ({math.exp(low):.2f} to {math.exp(high):.2f})"


if __name__ == "__main__":
    for name, pair in PAIRS.items():
        print(f"| {name} | {' | '.join(ratio(model, *pair) for model in MODELS)} |", flush=True)
