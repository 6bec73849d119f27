"""Time trt_bisect and Polygraphy to a reproducer, on the same real faults and the same GPU.

MODELS is a folder of cases: see docs/internals/benchmarks.md for how to export them.
"""

import argparse
import logging
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import trt_bisect as tb
from benchmarks import grafts, peer
from benchmarks.cases import profile_of
from tests.models import CASES, ONLY_LOCATE
from trt_bisect.backends.base import Job
from trt_bisect.judge.reference import Reference
from trt_bisect.portable.stopwatch import Stopwatch
from trt_bisect.trials.runner import Runner

logger = logging.getLogger("trt_bisect.benchmark")


@dataclass(frozen=True)
class Case:
    model: str
    fault: tuple | None = None
    after: str = "LayerNormalization"
    tolerance: float | None = None
    """For Polygraphy: above the healthy model's rounding, and below the fault."""


BENCHMARKS = {
    "bert_healthy": Case("bert_base_fp32"),
    "bert_hidden": Case("bert_base_fp32", grafts.HIDDEN, tolerance=0.02),
    "bert_shown": Case("bert_base_fp32", grafts.SHOWN, tolerance=0.02),
    "resnet50_shown": Case("resnet50_fp32", grafts.SHOWN, "Relu", tolerance=10),
    "resnet18_shown": Case("resnet18_fp32", grafts.SHOWN, "Relu", tolerance=0.1),
    "segformer_b0": Case("segformer_b0_fp32", tolerance=0.02),
    "whisper_encoder": Case("whisper_encoder_fp16"),
    "llama": Case("llama_fp32"),
    "forum_dynamic_width": Case("forum_dynamic_width"),
    "generated_487": Case("generated_487", tolerance=0.005),
    "generated_1349": Case("generated_1349", tolerance=0.005),
}


def write_case(case, models, folder):
    source = CASES / case.model if (CASES / case.model).exists() else models / case.model
    shutil.copytree(source, folder)
    if case.fault:
        model = grafts.grafted(onnx.load(source / "model.onnx"), case.fault, case.after)
        onnx.save(model, folder / "model.onnx")


def floor(folder, target):
    """Seconds for one build and run, in a process that is ready and holds the model."""
    os.dup2(os.open(folder / "floor.log", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    inputs = dict(np.load(folder / "inputs.npz"))
    profiles = [profile] if (profile := profile_of(folder)) else []
    job = Job((folder / "model.onnx").read_bytes(), [inputs], profiles)
    capabilities = target._start(0)
    if capabilities.cannot_run:
        raise tb.BisectError(f"This benchmark needs a GPU, and {capabilities.cannot_run}.")
    started = time.perf_counter()
    target._build(job, lambda phase: None)(inputs, Stopwatch(False))
    return time.perf_counter() - started, capabilities.description


def reproducer_cells(model, inputs, target, profile=None):
    """Its size, and whether it fails when built once more."""
    report = tb.bisect(model, inputs, profile=profile, target=target, cache=None, max_builds=1)
    size = sum(node.op_type != "Constant" for node in model.graph.node)
    return size, "yes" if report.verdict == "wrong" else "no"


def ours(case, folder, target, options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        least, description = fresh.submit(floor, folder, target).result()
    logger.debug("Starting")
    model, inputs, started = folder / "model.onnx", folder / "inputs.npz", time.perf_counter()
    options = {"profile": profile_of(folder), **options}
    report = tb.bisect(model, inputs, target=target, cache=folder / "cache", **options)
    returned, counts = time.perf_counter(), report._counts
    logger.debug("Returned: %s", report)
    culprit, cells, later = report.culprit and report.culprit.name, ("", ""), ""
    clock, builds, size = counts.confirmed[0] if counts.confirmed else (returned, report.builds, "")
    seconds, returned, nodes = clock - started, returned - started, sum(counts.sizes[:builds])
    if report.reproducer:
        model, inputs = report.reproducer.model, report.reproducer.inputs
        cells = size, reproducer_cells(model, inputs, target, report.reproducer.profile)[1]
        later = "; ".join(f"{step}: {took:.1f} s" for step, took in counts.seconds.items())
        later += f" ({'found' if report.workaround else 'none found'})."
        later += f" In all, {report.builds} builds of {sum(counts.sizes)} nodes."
        later += f" {report.causes} {report.kernels[:1]}"
    answer = f"{report.verdict} at `{culprit}`" if culprit else report.verdict
    if case.fault and culprit != case.fault[2]:
        answer += " (not the graft)"
    row = (f"{seconds:.1f}", f"{seconds / least:.1f}", f"{returned:.1f}")
    row += (builds, nodes, *cells)
    return (answer, f"{least:.1f}", *row), later, description


def theirs(case, folder, flags, limit):
    work = folder / "polygraphy"
    work.mkdir()
    peer.prepare(folder, work)
    started = time.perf_counter()
    model, built = peer.reduce(folder, work, case.tolerance, flags, limit)
    return model, built, time.perf_counter() - started


def their_row(folder, target, model, built, seconds):
    """Polygraphy saves no inputs, so its reproducer is fed the reference's values."""
    with Runner(tb.OnnxRuntime()) as runner:
        whole, inputs = onnx.load(folder / "model.onnx"), dict(np.load(folder / "inputs.npz"))
        values = Reference(runner).every_value(whole, inputs)
    feeds = {value.name: values[value.name] for value in model.graph.input}
    cells = reproducer_cells(model, feeds, target)
    return "", "", f"{seconds:.1f}", "", "", len(built), sum(built), *cells


def show(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def target_and_flags(tactic_sources):
    """The same settings for both tools. Polygraphy's own default is TF32 off."""
    if not tactic_sources:
        return tb.TensorRT(), []
    flags = ["--tactic-sources", *tactic_sources.lower().split(",")]
    return tb.TensorRT(tf32=False, tactic_sources=tactic_sources), flags


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--peer-jobs", type=int, default=1, help="chains at once; 0: skip them")
    parser.add_argument("--peer-seconds", type=float, default=360, help="for each chain")
    parser.add_argument("--no-later-steps", action="store_true", help="reducing, the workaround")
    parser.add_argument("--max-seconds", type=float, help="for each call of trt_bisect")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--tacticSources", help="for TensorRT 8 or 10; also turns TF32 off")
    parser.add_argument("--verbose", action="store_true", help="log each build with its time")
    args = parser.parse_args()
    if args.verbose:
        logging.basicConfig(format="%(relativeCreated)d %(message).2000s")
        logging.getLogger("trt_bisect").setLevel(logging.DEBUG)
    target, flags = target_and_flags(args.tacticSources)
    if flags:
        flags += ["--load-timing-cache", "timings", "--save-timing-cache", "timings"]
    options = {"max_seconds": args.max_seconds, "workers": args.workers}
    options |= ONLY_LOCATE if args.no_later_steps else {}
    cases = {name: BENCHMARKS[name] for name in args.names or BENCHMARKS}
    columns = "Case,Tool,Answer,Floor s,Seconds,/ floor,Whole call s,"
    columns += "Builds,Nodes built,Reproducer nodes,Fails"
    show(*columns.split(","))
    show(*["---"] * len(columns.split(",")))
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in cases}
        for name, case in cases.items():
            write_case(case, args.models, folders[name])
            row, later, description = ours(case, folders[name], target, options)
            show(f"`{name}`", "trt_bisect", *row)
            print(f"{name} on {description}. {later}", file=sys.stderr, flush=True)
        faulty = [name for name, case in cases.items() if case.tolerance and args.peer_jobs]
        with ThreadPoolExecutor(args.peer_jobs or 1) as pool:
            chains = {
                pool.submit(theirs, cases[name], folders[name], flags, args.peer_seconds): name
                for name in faulty
            }
            for chain in as_completed(chains):
                name = chains[chain]
                if isinstance(error := chain.exception(), subprocess.TimeoutExpired):
                    row = ["unfinished", "", f"over {args.peer_seconds:g}"]
                elif error:
                    log = (folders[name] / "polygraphy" / "log").read_text()
                    row = [f"stopped: {log.splitlines()[-1:] or error}"]
                else:
                    row = their_row(folders[name], target, *chain.result())
                show(f"`{name}`", "Polygraphy", *row)


if __name__ == "__main__":
    main()
