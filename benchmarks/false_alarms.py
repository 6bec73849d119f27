"""Bisect seeded random valid graphs on the installed TensorRT, and count the verdicts.

Real faults turn up among them, so `wrong` is not a false alarm in itself. One counts as backed
if ONNX Runtime and ONNX's evaluator agree on its reproducer. The size of its error is printed,
so that rounding would be plain to see.

With --workaround, it also counts the faults that get a workaround, a new profile or a fallback.
With --screen, it searches only the graphs whose outputs are plainly off, which finds faults sooner.

It runs the search of `tb.bisect`, but keeps the workers from one graph to the next: starting
hundreds of processes on one GPU would take most of the time.
"""

import argparse
import json
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import trt_bisect as tb
from benchmarks.random_graphs import random_graph
from trt_bisect.backends.evaluator import Evaluator
from trt_bisect.backends.stand_in import WithStandIn
from trt_bisect.judge.difference import relative_gap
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
PLAINLY_OFF = 5e-3
ONLY_LOCATE = Steps(shrink_nodes=False, shrink_tensors=False, workaround=False, neutral=False)


class KeptWorkers:
    """The search of `tb.bisect`, with the same workers for one model after another."""

    def __init__(self, stack, runner=Runner):
        self.backend = tb.TensorRT()
        self.target = stack.enter_context(runner(self.backend, TIMEOUT))
        self._first = stack.enter_context(Runner(WithStandIn()))
        self._second = stack.enter_context(Runner(Evaluator(), TIMEOUT))

    def is_off(self, case):
        job = case.graph.model, case.samples, case.profiles
        actual, expected = self.target.run(*job), self._first.run(*job)
        if actual.failure or expected.failure:
            return True
        pairs = ((x, actual.results[0][name]) for name, x in expected.results[0].items())
        return not all(x.shape == y.shape and relative_gap(x, y) < PLAINLY_OFF for x, y in pairs)

    def locate(self, case, workaround=False):
        target, before = self.target, self.target.builds
        references = Reference(self._first), SecondOpinion(self._second)
        steps = replace(ONLY_LOCATE, workaround=workaround)
        result = search(Session(case, target, *references, Tolerance(), steps))
        counts = Counts(target.counts.sizes[before:])
        started = target.as_started, self._first.as_started
        return tb.Report(result, case, Sides(*started, counts, self.backend, target.timeout))


def run_seeds(seeds, save, workaround, screen):
    with ExitStack() as stack:
        workers = KeptWorkers(stack)
        cases = ((seed, load_case(*random_graph(seed, dynamic=seed % 4 == 3))) for seed in seeds)
        return [
            shown(seed, workers.locate(case, workaround), save)
            for seed, case in cases
            if not screen or workers.is_off(case)
        ]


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
    if found := report.workaround or report.fallback:
        print(f"seed {seed}: {found.description}", flush=True)
    if save and report.reproducer:
        report.reproducer.save(save / str(seed))
        (save / f"{seed}.json").write_text(report.to_json())
    return data


def remedy(data):
    if found := data["workaround"]:
        keeps_profile = not re.search(
            "static profile|split the profile", found["description"], re.I
        )
        return "workaround" if keeps_profile else "new profile"
    return "fallback" if data["fallback"] else "none"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="graphs to run at once")
    parser.add_argument("--save", type=Path, help="a new folder for reports and reproducers")
    parser.add_argument("--workaround", action="store_true", help="look for one too")
    parser.add_argument("--screen", action="store_true", help="skip graphs that look right")
    parser.add_argument("--seeds", type=int, nargs="+", help="only these")
    args = parser.parse_args()
    seeds = args.seeds or range(args.first, args.first + args.count)
    shares = [seeds[job :: args.jobs] for job in range(args.jobs)]
    with ProcessPoolExecutor(args.jobs) as pool:
        options = {"save": args.save, "workaround": args.workaround, "screen": args.screen}
        done = pool.map(partial(run_seeds, **options), shares)
        reports = [report for share in done for report in share]
    wrong = [f for report in reports for f in report["findings"] if f["verdict"] == "wrong"]
    print(reports[0]["target"], dict(Counter(report["verdict"] for report in reports)))
    print(
        f"{sum(f['evaluator_agrees'] is True for f in wrong)} of {len(wrong)} `wrong` are backed."
    )
    if args.workaround:
        print(dict(Counter(remedy(x) for x in reports if x["verdict"] in ("wrong", "fails"))))


if __name__ == "__main__":
    main()
