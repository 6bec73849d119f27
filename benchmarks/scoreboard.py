"""Time trt_bisect on real faults, against the floor and the aims, and print a Markdown table.

FOLDER holds the models. Those that it lacks are exported first, which needs PyTorch, timm and
transformers. The floor is one build and run of the model. Each call has a cold cache and a fresh
process, and should have the machine to itself.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import trt_bisect as tb
from benchmarks import conversions, export_models, grafts, peer
from benchmarks.cases import show, show_head, size
from benchmarks.measuring import in_fresh_process, measure
from tests.models import CASES, ONLY_LOCATE
from trt_bisect.judge.reference import Reference
from trt_bisect.trials.runner import Runner

RTX, CLASSIC = "TensorRT-RTX", "TensorRT 8 to 11"
TACTIC_SOURCES = {RTX: None, CLASSIC: "CUBLAS,CUBLAS_LT"}
POINTS = ("reproducer", "remedy", "whole call")
COLUMNS = (
    *("Work", "Verdict", "Floor s"),
    *(f"{point.capitalize()}: s / floors / builds" for point in POINTS),
    *("GB: caller / all", "Reproducer nodes", "Remedy", "Aim", "Met"),
)
PEER_COLUMNS = ("Work", "Tool", "Seconds", "Builds", "Nodes built", "Reproducer nodes", "Fails")
DEPTH, MOST_DEPTH = "depth", 10
# The rows of conversions.py, for the models that export_conversions.py has put in FOLDER.
CONVERT = "convert"
BERT_TOKENS = 128


class Aim(NamedTuple):
    """The most that a call may spend to reach a point, in "s", "floors", "builds" or "GB"."""

    point: str
    most: float
    unit: str

    def __str__(self):
        return f"{self.point} in {self.most:g} {self.unit}"

    def is_met(self, found):
        spent = (spending(found, self.point) | {"GB": _gigabytes(found)}).get(self.unit)
        return spent is not None and spent <= self.most


@dataclass(frozen=True)
class Row:
    model: str
    """The name of its folder, in tests/cases or in FOLDER."""
    verdict: str
    """The true one. No aim is met with another."""
    aims: tuple[Aim, ...] = ()
    product: str | None = None
    """The one that it is for. None for both."""
    max_seconds: float | None = None
    settings: dict = field(default_factory=dict)
    graft: tuple | None = None
    after: str = "LayerNormalization"
    tolerance: float | None = None
    """For Polygraphy: above the healthy model's rounding, and below the fault."""


# The time limits of each product's rows come to 12 minutes. Exports and floors take the rest of 15.
ROWS = {
    "segformer_b0": Row(
        "segformer_b0_fp32",
        "wrong",
        (Aim("remedy", 3, "floors"), Aim("whole call", 4, "floors")),
        RTX,
        max_seconds=80,
        tolerance=0.02,
    ),
    **{
        name: Row(name, "wrong", (Aim("whole call", 6, "floors"),), RTX, 40, tolerance=0.005)
        for name in ("generated_487", "generated_1349")
    },
    "encodec": Row("encodec_fp32", "fails", (Aim("remedy", 40, "s"),), RTX, 100),
    "coat": Row(
        "coat_fp32", "wrong", (Aim("culprit", 120, "s"), Aim("remedy", 120, "s")), RTX, 130
    ),
    "llama": Row("llama_fp32", "match", (Aim("whole call", 2, "floors"),), RTX, 40),
    "llama_1b": Row("llama_1b_fp16", "match", (Aim("whole call", 3, "floors"),), RTX, 100),
    # TensorRT-RTX 1.4 swaps the rows and columns of the tokens in its attention.
    "sam": Row(
        "sam_fp16", "wrong", (Aim("reproducer", 5, "floors"), Aim("whole call", 6, "GB")), RTX, 100
    ),
    # From export_pretrained.py.
    "whisper_encoder": Row(
        "whisper_encoder_fp16", "match", (Aim("whole call", 2, "floors"),), RTX, 40
    ),
    # A third party's file: https://github.com/NVIDIA/TensorRT/issues/2457
    "forum_dynamic_width": Row(
        "forum_dynamic_width",
        "wrong",
        (Aim("remedy", 60, "builds"), Aim("whole call", 120, "s")),
        CLASSIC,
        max_seconds=240,
    ),
    "t5": Row("t5_fp32", "fails", (Aim("remedy", 5, "floors"),), CLASSIC, 360, {"fp16": True}),
}
ON_REQUEST = {
    # From export_refused.py.
    "faster_rcnn": Row("faster_rcnn_fp32", "fails", (Aim("whole call", 60, "s"),), RTX),
    "bert_healthy": Row("bert_base_fp32", "match"),
    "bert_hidden": Row("bert_base_fp32", "wrong", graft=grafts.HIDDEN, tolerance=0.02),
    "bert_shown": Row("bert_base_fp32", "wrong", graft=grafts.SHOWN, tolerance=0.02),
    "resnet50_shown": Row("resnet50_fp32", "wrong", graft=grafts.SHOWN, after="Relu", tolerance=10),
    "resnet18_shown": Row(
        "resnet18_fp32", "wrong", graft=grafts.SHOWN, after="Relu", tolerance=0.1
    ),
    "llama_1b_graft": Row(
        "llama_1b_fp16",
        "wrong",
        (Aim("reproducer", 5, "floors"),),
        graft=grafts.SHOWN,
        after="MatMul",
    ),
    "llama_7b": Row("llama_7b_fp16", "match"),
    **{
        f"{name}_served": Row(row.model, "match", settings={"cuda_graph": True, "contexts": 4})
        for name, row in ROWS.items()
        if row.verdict == "match"
    },
}


def spending(found, point):
    """Give what a call had spent at a point, by unit. Empty if it never got there."""
    if not (cost := found.costs.get(point)):
        return {}
    return {
        "s": cost.seconds,
        "floors": found.floor and cost.seconds / found.floor,
        "builds": cost.builds,
    }


def cells(row, found):
    """Format a measurement as the cells that follow the row's name."""
    answer = f"{found.verdict} at `{found.culprit}`" if found.culprit else found.verdict
    has_other_culprit = row.graft and found.culprit != row.graft[2]
    is_right = found.verdict == row.verdict and not has_other_culprit
    missed = ["memory" if x.unit == "GB" else x.point for x in row.aims if not x.is_met(found)]
    if not is_right:
        met = "no: " + ("not the graft" if found.verdict == row.verdict else f"not {row.verdict}")
    else:
        met = f"no: {', '.join(missed)}" if missed else "yes"
    return (
        answer,
        _figure(found.floor) + " (mended)" * found.is_floor_of_mended,
        *(" / ".join(map(_figure, spending(found, point).values())) for point in POINTS),
        " / ".join(_figure(x and x / 1e9) for x in (found.peak_bytes, found.peak_bytes_in_all)),
        size(found.reproducer[0]) if found.reproducer else "",
        textwrap.shorten(found.remedy, 80, placeholder=" ..."),
        "; ".join(map(str, row.aims)),
        met,
    )


def _gigabytes(found):
    return found.peak_bytes and found.peak_bytes / 1e9


def _figure(number):
    return "-" if number is None else f"{number:.1f}" if isinstance(number, float) else str(number)


def source_of(row, models):
    """Find the folder that has a row's model. None if there is none."""
    folders = (root / row.model for root in (CASES, models))
    return next((each for each in folders if (each / "model.onnx").exists()), None)


def export_missing(rows, models):
    """Export the models that these rows lack, all at once. Says whether that worked."""
    lacking = {row.model for row in rows if not source_of(row, models)}
    wanted = [each.rpartition("_")[::2] for each in sorted(lacking)]
    names = {name: precision for name, precision in wanted if name in export_models.NAMES}
    with ProcessPoolExecutor(len(names) or 1) as pool:
        export = partial(pool.submit, export_models.export, models, BERT_TOKENS)
        jobs = [export(name, [precision]) for name, precision in names.items()]
    errors = {name: job.exception() for name, job in zip(names, jobs, strict=True)}
    for name, error in errors.items():
        if error:
            print(f"{name} could not be exported: {error!r}", file=sys.stderr)
    return not any(errors.values())


def case_for(row, source, scratch):
    """Give the folder to bisect: the source, or a copy in `scratch` that has the row's graft."""
    if not row.graft:
        return source
    case = Path(tempfile.mkdtemp(dir=scratch))
    shutil.copytree(source, case, dirs_exist_ok=True)
    model = onnx.load(source / "model.onnx", load_external_data=False)
    onnx.save(grafts.grafted(model, row.graft, row.after), case / "model.onnx")
    return case


def show_note(name, note, columns=COLUMNS):
    show(f"`{name}`", note, *[""] * (len(columns) - 2))


def show_depth():
    """Count the builds that wait for each other, on a planted fault that needs no GPU."""
    from benchmarks.depth import depth

    builds = depth()
    work = f"`{DEPTH}`: a planted fused fault in 12 nodes, 8 workers"
    waiting, met = f"{builds} builds that wait for each other", builds <= MOST_DEPTH
    figures = ("", "", "", waiting, "", "", "", f"{MOST_DEPTH} such builds", "yes" if met else "no")
    show(work, "not a TensorRT result", *figures)


def show_rows(rows, product, args, scratch):
    """Measure and print each row. Gives the case, target and measurement of those that ran."""
    default, _ = peer.target_and_flags(TACTIC_SOURCES[product])
    options, measured = (
        {"workers": args.workers, **(ONLY_LOCATE if args.no_later_steps else {})},
        {},
    )
    for name, row in rows.items():
        if row.product not in (None, product):
            show_note(name, f"skipped: it is for {row.product}")
        elif not (source := source_of(row, args.folder)):
            show_note(name, f"skipped: {args.folder / row.model} has no model.onnx")
        else:
            case, target = case_for(row, source, scratch), replace(default, **row.settings)
            log, limit = args.verbose and args.verbose / f"{name}.log", args.max_seconds
            try:
                found = measure(case, target, log, max_seconds=limit or row.max_seconds, **options)
            except Exception as error:  # The other rows are still worth their time.
                show_note(name, f"error: {error!r}")
                continue
            show(f"`{name}`", *cells(row, found))
            measured[name] = case, target, found
    return measured


def show_peer(rows, measured, flags, args, scratch):
    """Run Polygraphy's chain on the rows that have a tolerance, and print both tools' costs."""
    show_head(PEER_COLUMNS)
    compared = {name: each for name, each in measured.items() if rows[name].tolerance}
    for name, (_, target, found) in compared.items():
        if found.reproducer and (cost := found.costs.get("reproducer")):
            figures = f"{cost.seconds:.1f}", cost.builds, cost.nodes_built
            show(f"`{name}`", "trt_bisect", *figures, *_checked(*found.reproducer, target))
    if flags:
        flags = [*flags, "--load-timing-cache", "timings", "--save-timing-cache", "timings"]

    def chain(name):
        (work := scratch / name).mkdir()
        peer.prepare(case := compared[name][0], work)
        started = time.perf_counter()
        model, built = peer.reduce(case, work, rows[name].tolerance, flags, args.peer_seconds)
        return model, (f"{time.perf_counter() - started:.1f}", len(built), sum(built))

    with ThreadPoolExecutor(args.peer_jobs) as pool:
        chains = {pool.submit(chain, name): name for name in compared}
        for done in as_completed(chains):
            name = chains[done]
            if isinstance(error := done.exception(), subprocess.TimeoutExpired):
                show_note(name, f"Polygraphy: over {args.peer_seconds:g} s", PEER_COLUMNS)
            elif error:
                last_words = (scratch / name / "log").read_text().splitlines()[-1:]
                show_note(name, f"Polygraphy stopped: {last_words or error}", PEER_COLUMNS)
            else:
                (case, target, _), (model, figures) = compared[name], done.result()
                checked = _checked(model, _feeds(case, model), None, target)
                show(f"`{name}`", "Polygraphy", *figures, *checked)


def _feeds(case, reduced):
    """Give the reference's values for a reduced model's inputs, since Polygraphy saves none."""
    with Runner(tb.OnnxRuntime()) as runner:
        whole, inputs = onnx.load(case / "model.onnx"), dict(np.load(case / "inputs.npz"))
        values = Reference(runner).every_value(whole, inputs)
    return {value.name: values[value.name] for value in reduced.graph.input}


def _checked(model, inputs, profile, target):
    """Give a reproducer's size, and whether it fails when built once more."""
    options = {"cache": None, "max_builds": 1, "progress": False}
    report = tb.bisect(model, inputs, profile=profile, target=target, **options)
    return size(model), "yes" if report.verdict == "wrong" else "no"


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    others = ", ".join([*ON_REQUEST, CONVERT])
    names = f"default: {', '.join([*ROWS, DEPTH])}; on request: {others}"
    parser.add_argument("rows", nargs="*", default=[*ROWS, DEPTH], metavar="ROW", help=names)
    parser.add_argument("--export-only", action="store_true", help="for both products")
    parser.add_argument("--verbose", type=Path, metavar="LOGS", help="a folder for each row's log")
    parser.add_argument("--max-seconds", type=float, help="for each call, in place of the row's")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--no-later-steps", action="store_true", help="reducing, the workaround")
    parser.add_argument("--peer", action="store_true", help="then time Polygraphy on the same rows")
    parser.add_argument("--peer-jobs", type=int, default=1, help="its chains at once")
    parser.add_argument("--peer-seconds", type=float, default=360, help="for each chain")
    args = parser.parse_intermixed_args()
    if unknown := set(args.rows) - {*ROWS, *ON_REQUEST, DEPTH, CONVERT}:
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    return args


def main():
    args = arguments()
    rows = {name: (ROWS | ON_REQUEST)[name] for name in args.rows if name not in (DEPTH, CONVERT)}
    if args.export_only:
        sys.exit(0 if export_missing(rows.values(), args.folder) else 1)
    description = in_fresh_process(tb.TensorRT()._start, 0).description
    product = RTX if description.startswith(RTX) else CLASSIC
    export_missing([row for row in rows.values() if row.product in (None, product)], args.folder)
    if args.verbose:
        args.verbose.mkdir(parents=True, exist_ok=True)
    print(f"{description}\n")
    show_head(COLUMNS)
    with tempfile.TemporaryDirectory() as scratch:
        measured = show_rows(rows, product, args, Path(scratch))
        if DEPTH in args.rows:
            show_depth()
        if args.peer:
            print()
            _, flags = peer.target_and_flags(TACTIC_SOURCES[product])
            show_peer(rows, measured, flags, args, Path(scratch))
    if CONVERT in args.rows:
        print()
        conversions.show_rows(conversions.cases_in(args.folder))


if __name__ == "__main__":
    main()
