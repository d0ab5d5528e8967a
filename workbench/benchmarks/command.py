"""`python -m workbench.bench`: runs the cases, and reports them as a table and as JSON."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from workbench import backends
from workbench._errors import (
    BackendError,
    InputError,
    needing_extra,
    require_choice,
    require_int,
    say,
)
from workbench._table import table
from workbench._timing import interleave
from workbench.backends.cuda import choice
from workbench.benchmarks import convolutions, gpu_cases
from workbench.benchmarks.cases import Case, Sizes, cases, gpt_name
from workbench.benchmarks.masks import mask_rows
from workbench.benchmarks.memory import peak_megabytes
from workbench.native import gpu as gpus
from workbench.tracking.environment import describe_environment

FORMAT = 1
_AGAINST_DENSE = ("forward", "products", "layer", "small", "step", "convolution")
_GROUPS = (*_AGAINST_DENSE, "memory", "budget", "masks", "statistics")
_GPU_REPEATS = 5  # calls in one timing, so that the host gets ahead as it does in training
_QUICK = Sizes(tokens=256, shapes=((256, 128),), width=128, depth=1)
_QUICK_RUN = ("model.width=16", "data.context=8", "trainer.batch_size=2")
_MASK_SIDE, _LONG_RUN, _QUICK_VIEW = 4096, 100_000, (64, 100)


def bench_command(words: Sequence[str]) -> None:
    options = _parse(words)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    results = {"format": FORMAT, **(_on_cpu if options.backend == "cpu" else _on_gpu)(options)}
    print(_tables(results), file=sys.stderr if options.json == "-" else sys.stdout)
    if options.json == "-":
        print(json.dumps(results, indent=1))
    elif options.json:
        Path(options.json).write_text(json.dumps(results, indent=1))


def _on_cpu(options: argparse.Namespace) -> dict[str, Any]:
    instruction_set = backends.load_cpu().kernels.instruction_set
    sizes = _QUICK if options.quick else Sizes()
    results: dict[str, Any] = {
        "environment": {**describe_environment(), "instruction_set": instruction_set},
        "speed": [
            _row(case, interleave([case.dense, *case.other_dense, case.ours], options.rounds))
            for group in _announced(options.only, _AGAINST_DENSE)
            for case in _cases(group, options.quick)
        ],
    }
    for _ in _announced(options.only, ["masks"]):
        results["masks"] = mask_rows(
            sizes.width if options.quick else _MASK_SIDE, not options.quick
        )
    for _ in _announced(options.only, ["statistics"]):
        # Imported here, so that the rest runs where there is only torch, as `make gpu-check` does.
        from workbench.benchmarks.logging_cost import RUNS, logging_row

        smaller = _QUICK_RUN if options.quick else ()
        results["statistics"] = [logging_row(run, options.rounds, smaller) for run in RUNS]
    for _ in _announced(options.only, ["views"]):
        with needing_extra("notebooks", "--only views"):
            from workbench.benchmarks.views import view_rows
        results["views"] = view_rows(*(_QUICK_VIEW if options.quick else (_MASK_SIDE, _LONG_RUN)))
    for _ in _announced(options.only, ["memory"]):
        dense, ours = (peak_megabytes(sizes, backend) for backend in (None, "cpu"))
        results["memory"] = {
            "shape": gpt_name(sizes),
            "dense_mb": dense,
            "ours_mb": ours,
            "ratio": ours / dense,
        }
    for _ in _announced(options.only, ["budget"]):
        images = convolutions.QUICK if options.quick else convolutions.LARGE
        results["budget"] = convolutions.budget_rows(images, options.quick)
    return results


def _cases(group: str, quick: bool) -> Iterator[Case]:
    if group == "convolution":
        return convolutions.convolution_cases(
            (convolutions.QUICK,) if quick else convolutions.TIMED
        )
    return cases(group, _QUICK if quick else Sizes())


def _on_gpu(options: argparse.Namespace) -> dict[str, Any]:
    if reason := gpus.why_none():
        raise BackendError(f"back end {options.backend!r} needs CUDA, and {reason}.")
    gpu = gpus.find(torch.device("cuda"))
    sizes = _QUICK if options.quick else gpu_cases.SIZES
    return {
        "environment": {**describe_environment(), "gpu": gpu.name, "backend": options.backend},
        "speed": [
            _row(case, gpu.interleave([case.dense, case.ours], options.rounds, _GPU_REPEATS))
            for group in _announced(options.only, gpu_cases.GROUPS)
            for case in gpu_cases.cases(group, sizes, gpu, options.backend)
        ],
    }


def _announced(wanted: Sequence[str], among: Sequence[str]) -> Iterator[str]:
    for group in filter(among.__contains__, wanted):
        say(f"measuring {group}")
        yield group


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m workbench.bench",
        description="Times a back end beside dense torch: a CPU in fp32, a GPU in bf16.",
    )
    add = parser.add_argument
    add("--backend", default="cpu", help="cpu (the default), cutlass or cusparselt")
    offered = (
        f"of: {', '.join(_GROUPS)}, and on request views; on a GPU: {', '.join(gpu_cases.GROUPS)}"
    )
    add("--only", nargs="+", metavar="GROUP", help=offered)
    add("--threads", type=int, default=torch.get_num_threads(), help="default: %(default)s")
    add("--rounds", type=int, default=30, help="timings of each side; default: %(default)s")
    add("--quick", action="store_true", help="tiny sizes, to see that it runs")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or to stdout")
    options = parser.parse_args(words)
    require_choice("back end", options.backend, ["cpu", *choice.BACKENDS])
    groups = _GROUPS if options.backend == "cpu" else gpu_cases.GROUPS
    options.only = options.only or groups
    for group in options.only:
        require_choice("group", group, [*groups, "views"] if groups is _GROUPS else groups)
    require_int("--threads", options.threads, most=1024)
    require_int("--rounds", options.rounds, least=2)
    if options.json not in (None, "-"):
        path = Path(options.json)
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"--json: {path} is not a file in a folder that exists.")
    return options


def _row(case: Case, times: list[list[float]]) -> dict[str, Any]:
    dense, ours = min(times[:-1], key=statistics.median), times[-1]
    low, middle, high = statistics.quantiles([d / o for d, o in zip(dense, ours, strict=True)])
    return {
        "work": case.work,
        "shape": case.shape,
        "tokens": case.tokens,
        "dense_ms": 1000 * statistics.median(dense) / case.repeats,
        "ours_ms": 1000 * statistics.median(ours) / case.repeats,
        "speedup": middle,
        "speedup_quartiles": [low, high],
        "error": case.error,
    }


def _tables(results: dict[str, Any]) -> str:
    environment = results["environment"]
    form = (
        "{gpu}, {backend}"
        if "gpu" in environment
        else "{processor}, {instruction_set}, {threads} threads"
    )
    parts = [f"{form.format(**environment)}, torch {environment['versions']['torch']}"]
    rows = [("work", "shape", "tokens", "dense ms", "ours ms", "speed-up", "quartiles", "error")]
    rows += [
        (
            row["work"],
            row["shape"],
            str(row["tokens"]),
            f"{row['dense_ms']:.4g}",
            f"{row['ours_ms']:.4g}",
            f"{row['speedup']:.2f}x",
            "{:.2f}-{:.2f}".format(*row["speedup_quartiles"]),
            f"{row['error']:.0e}",
        )
        for row in results["speed"]
    ]
    if results["speed"]:
        parts.append(table(rows))
    if "masks" in results:
        masks = [
            (
                r["pattern"],
                r["shape"],
                f"{r['seconds']:.3f}",
                "" if r["memory"] is None else f"{r['memory']:.2f}x",
            )
            for r in results["masks"]
        ]
        parts.append(table([("make_mask", "shape", "seconds", "peak memory"), *masks]))
    if "statistics" in results:
        runs = [
            (
                r["run"],
                f"{r['step_ms']:.1f}",
                f"{r['row_ms']:.1f}",
                f"{r['bare_row_ms']:.1f}",
                str(r["interval"]),
                f"{r['share']:.2%}",
            )
            for r in results["statistics"]
        ]
        parts.append(
            table([("statistics in", "step ms", "row ms", "without", "interval", "share"), *runs])
        )
    if "views" in results:
        moves = [
            (r["work"], f"{r['ms']:.0f}", f"{r['slowest_ms']:.0f}", f"{r['kb']:.0f}")
            for r in results["views"]
        ]
        parts.append(table([("wb.explore", "median ms", "slowest ms", "most kB sent"), *moves]))
    if "budget" in results:
        peaks = [
            (
                r["work"],
                r["shape"],
                f"{r['unfolded_mb']:.0f}",
                r["budget"] or "none",
                f"{r['scratch_mb']:.0f}",
            )
            for r in results["budget"]
        ]
        parts.append(
            table([("convolution", "shape", "unfolded MB", "budget", "scratch MB"), *peaks])
        )
    if "memory" in results:
        line = "{shape}: dense {dense_mb:.0f} MB, ours {ours_mb:.0f} MB, {ratio:.2f}x"
        parts.append("peak memory of the step, " + line.format(**results["memory"]))
    return "\n\n".join(parts)
