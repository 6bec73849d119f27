"""Measure what tb.record costs a program. Usage: python -m benchmarks.recording"""

import statistics
import time

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

import trt_bisect as tb

CALLS, ROUNDS = 10_000, 5
MOST_SLOWDOWN = 0.1


def session_of(text, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> graph {text}')
    model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def ones(*shape):
    return np.full(shape, 0.01, np.float32)


def dense(width):
    session = session_of(
        f"(float[n, {width}] x) => (float[n, {width}] y) {{ y = MatMul(x, w) }}",
        w=ones(width, width),
    )
    batches = [ones(rows, width) for rows in (8, 16, 24)]
    return lambda number: session.run(None, {"x": batches[number % 3]})


def convolution():
    text = "(float[1, 3, 224, 224] x) => (float[1, 16, h, w] y) { y = Conv<strides=[2, 2]>(x, k) }"
    session, image = session_of(text, k=ones(16, 3, 5, 5)), ones(1, 3, 224, 224)
    return lambda _: session.run(None, {"x": image})


def decoder():
    session = session_of(
        """(float[8, 1, 256] x, float[8, past, 256] cache)
        => (float[8, total, 256] grown, float[8, total, 1] y) {
            new = MatMul(x, w)
            grown = Concat<axis=1>(cache, new)
            query = Transpose<perm=[0, 2, 1]>(new)
            y = MatMul(grown, query)
        }""",
        w=ones(256, 256),
    )
    state = {"x": ones(8, 1, 256)}

    def step(number):
        state["cache"] = state["cache"] if number % 1000 else ones(8, 0, 256)
        state["cache"], _ = session.run(None, state)

    return step


def seconds(step):
    """Count this process's own time, which other work on the machine disturbs least."""
    started = time.process_time()
    for number in range(CALLS):
        step(number)
    return time.process_time() - started


def main():
    programs = {
        "a product of 64 columns": dense(64),
        "a product of 512 columns": dense(512),
        "a product of 2,048 columns": dense(2048),
        "one convolution of an image": convolution(),
        "a cache that grows to 8 MiB": decoder(),
    }
    for name, step in programs.items():
        plain, recorded = [], []
        for _ in range(ROUNDS):
            plain.append(seconds(step))
            with tb.record() as recording:
                recorded.append(seconds(step))
        base, slowdown = min(plain), statistics.median(np.divide(recorded, plain)) - 1
        kept = recording[0].inputs
        size = sum(array.nbytes for call in kept for array in call.values()) / 2**20
        aim = "met" if slowdown < MOST_SLOWDOWN else "missed"
        print(
            f"{name}: {1e6 * base / CALLS:.0f} us a call, {slowdown:+.1%} "
            f"({aim}), {len(kept)} calls kept, {size:.1f} MiB"
        )


if __name__ == "__main__":
    main()
