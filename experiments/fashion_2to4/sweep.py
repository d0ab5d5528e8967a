"""Runs the study, and writes results.csv beside this file."""

import csv
import itertools
import time
from pathlib import Path

import workbench as wb

METHODS, SEEDS = ("dense", "sr_ste", "magnitude"), (0, 1, 2)
METRICS = ("eval/accuracy", "test/accuracy", "speed/vs_dense")


def measure(method: str, seed: int) -> list[object]:
    began = time.perf_counter()
    run = wb.train("+exp=fashion_2to4", f"method={method}", f"seed={seed}", "trainer.threads=2")
    metrics, seconds = run.summary["metrics"], time.perf_counter() - began
    return [method, seed, *(f"{metrics[name]:.4f}" for name in METRICS), round(seconds)]


if __name__ == "__main__":
    rows = list(itertools.starmap(measure, itertools.product(METHODS, SEEDS)))
    with Path(__file__).with_name("results.csv").open("w") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [("method", "seed", *METRICS, "seconds"), *rows]
        )
