"""Bisect ONNX's own operator tests on the installed TensorRT, and hold the verdicts to them.

Each test's expected values and tolerance say whether TensorRT differs. The search sees neither.
A test that does not parse is tried again with its later inputs as weights.
"""

import argparse
import fnmatch
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import numpy as np

import trt_bisect as tb
from benchmarks.false_alarms import KeptWorkers
from benchmarks.operator_tests import operator_tests
from trt_bisect.judge.difference import distance, relative_gap
from trt_bisect.loading.case import load_case

TIMEOUT = 15
AGREES, DIFFERS = "gives the expected values", "differs"
ALARMS = ("wrong", "overflow", "undefined", "rounding")
MOST_NAMED = 30


@cache
def workers():
    return KeptWorkers(ExitStack(), TIMEOUT)  # They end with this process.


def parses(case):
    target = workers().target
    return not target.outcome(target.submit(case.graph.model, [], survey=True)).failure


def run_test(test, searches_refused):
    """Its name, what TensorRT does, the verdict, and the largest relative error."""
    try:
        case = load_case(test.model, test.inputs or None)
        if not (is_parsed := parses(case)) and len(test.inputs) > 1:
            test = test.with_weights()
            is_parsed = parses(case := load_case(test.model, test.inputs))
        if not is_parsed and not searches_refused:
            return test.name, "does not parse it", "not searched", 0.0
        report = workers().locate(case)
    except tb.BisectError as error:
        return test.name, "not tried", str(error).split(". ")[-1], 0.0
    if report.verdict == "fails":
        return test.name, "fails", f"fails ({report.stage})", 0.0
    actual = {name: report._tensors._outputs.get(name) for name in test.expected}
    if any(array is None for array in actual.values()):
        return test.name, "gives no values", report.verdict, 0.0
    error = max(relative_gap(test.expected[name], array) for name, array in actual.items())
    agrees = all(is_close(test, test.expected[name], array) for name, array in actual.items())
    return test.name, AGREES if agrees else DIFFERS, report.verdict, error


def is_close(test, expected, actual):
    if expected.shape != actual.shape:
        return False
    size = np.nan_to_num(distance(expected, np.zeros_like(expected)), posinf=0)
    return (distance(expected, actual) <= test.atol + test.rtol * size).all()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="glob patterns; default: all")
    parser.add_argument("--jobs", type=int, default=1, help="tests to run at once")
    parser.add_argument("--refused", action="store_true", help="search those that do not parse too")
    args = parser.parse_args()
    tests, others = operator_tests()
    tests = [x for x in tests if any(fnmatch.fnmatch(x.name, each) for each in args.names)]
    groups = defaultdict(dict)
    with ProcessPoolExecutor(args.jobs) as pool:
        run = partial(run_test, searches_refused=args.refused)
        for name, what, verdict, error in pool.map(run, tests):
            groups[what, verdict][name] = error
    print(f"{len(tests)} tests, and {others} more with inputs or outputs that are no tensors.\n")
    print("| TensorRT | Verdict | Tests | Which, with the relative error |\n|---|---|---|---|")
    for (what, verdict), errors in sorted(groups.items()):
        largest = Counter(errors).most_common(MOST_NAMED if len(errors) <= MOST_NAMED else 3)
        named = ", ".join(f"`{name}`" + (f" {x:.2g}" if x else "") for name, x in largest)
        print(f"| {what} | {verdict} | {len(errors)} | {named} |")
    alarms = sum(len(groups[AGREES, verdict]) for verdict in ALARMS)
    print(f"\n{alarms} false alarms.")
    return alarms


if __name__ == "__main__":
    raise SystemExit(main())
