"""Bisect seeded random valid graphs on the installed TensorRT, and count the verdicts.

Real faults turn up among them, so `wrong` is not a false alarm in itself. One counts as backed
if ONNX Runtime and ONNX's evaluator agree on its reproducer. The size of its error is printed,
so that rounding would be plain to see.
"""

import argparse
import functools
import json
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import trt_bisect as tb
from benchmarks.random_graphs import random_graph
from tests.models import ONLY_LOCATE


def run_seed(seed, save):
    model, inputs, profile = random_graph(seed, dynamic=seed % 4 == 3)
    report = tb.bisect(
        model, inputs, profile=profile, timeout=60, cache=None, workers=1, **ONLY_LOCATE
    )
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
        (report.reproducer.save(save / str(seed)) / "report.json").write_text(report.to_json())
    return data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="graphs to run at once")
    parser.add_argument("--save", type=Path, help="a new folder for the reproducers")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    with ProcessPoolExecutor(args.jobs) as pool:
        reports = list(pool.map(functools.partial(run_seed, save=args.save), seeds))
    wrong = [f for report in reports for f in report["findings"] if f["verdict"] == "wrong"]
    print(reports[0]["target"], dict(Counter(report["verdict"] for report in reports)))
    print(
        f"{sum(f['evaluator_agrees'] is True for f in wrong)} of {len(wrong)} `wrong` are backed."
    )


if __name__ == "__main__":
    main()
