"""Bisect seeded random valid graphs on the installed TensorRT, and count the verdicts.

Real faults turn up among them, so `wrong` is not a false alarm in itself. One counts as backed
if ONNX Runtime and ONNX's evaluator agree on its reproducer. The size of its error is printed,
so that rounding would be plain to see.

It runs the search of `tb.bisect`, but keeps the workers from one graph to the next: starting
hundreds of processes on one GPU would take most of the time.
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import trt_bisect as tb
from benchmarks.random_graphs import random_graph
from trt_bisect.backends.evaluator import Evaluator
from trt_bisect.judge.reference import Reference
from trt_bisect.judge.second_opinion import SecondOpinion
from trt_bisect.judge.tolerance import Tolerance
from trt_bisect.loading.case import load_case
from trt_bisect.pipeline import search
from trt_bisect.report.story import Sides
from trt_bisect.search.session import Session, Steps
from trt_bisect.trials.counts import Counts
from trt_bisect.trials.runner import Runner

TIMEOUT = 60
ONLY_LOCATE = Steps(shrink_nodes=False, shrink_tensors=False, workaround=False, neutral=False)


def run_seeds(seeds, save):
    backend, reports = tb.TensorRT(), []
    with (
        Runner(backend, TIMEOUT) as target,
        Runner(tb.OnnxRuntime()) as first,
        Runner(Evaluator(), TIMEOUT) as second,
    ):
        references = Reference(first), SecondOpinion(second)
        for seed in seeds:
            case, before = load_case(*random_graph(seed, dynamic=seed % 4 == 3)), target.builds
            result = search(Session(case, target, *references, Tolerance(), ONLY_LOCATE))
            counts = Counts(target.counts.sizes[before:])
            sides = Sides(target.as_started, first.as_started, counts, backend, TIMEOUT)
            reports.append(shown(seed, tb.Report(result, case, sides), save))
    return reports


def shown(seed, report, save):
    data = json.loads(report.to_json())
    for finding in data["findings"]:
        errors = [
            (each["relative_error"], each["largest_error"]) for each in finding["differences"]
        ]
        print(
            f"seed {seed}: {finding['summary']}",
            f"With {[each['op_type'] for each in finding['needs']]}.",
            f"Relative and largest error {errors[0]}." if errors else "",
            f"Both references agree: {finding['evaluator_agrees']}." if errors else "",
            flush=True,
        )
    if save and report.reproducer:
        report.reproducer.save(save / str(seed))
    return data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="graphs to run at once")
    parser.add_argument("--save", type=Path, help="a new folder for the reproducers")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    shares = [seeds[job :: args.jobs] for job in range(args.jobs)]
    with ProcessPoolExecutor(args.jobs) as pool:
        done = pool.map(partial(run_seeds, save=args.save), shares)
        reports = [report for share in done for report in share]
    wrong = [f for report in reports for f in report["findings"] if f["verdict"] == "wrong"]
    print(reports[0]["target"], dict(Counter(report["verdict"] for report in reports)))
    print(
        f"{sum(f['evaluator_agrees'] is True for f in wrong)} of {len(wrong)} `wrong` are backed."
    )


if __name__ == "__main__":
    main()
