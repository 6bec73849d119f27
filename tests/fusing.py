"""A test target that logs kernels and shows unfused tensors. Its results are not TensorRT's."""

import sys
from dataclasses import dataclass, replace

import onnx

from tests.targets import Compiled, healthy
from trt_bisect.backends.kernels import Kernel, log_line


@dataclass(frozen=True)
class Fusing(Compiled):
    """Each node is a kernel, but for those in `fused`, which join the next one's.

    `fault` changes the model in place. The tensors in `turned` are shown with their axes reversed.
    """

    fused: tuple = ()
    turned: tuple = ()
    verbose: bool = False

    def _start(self, worker):
        able = {"shows_unfused": True, "verbose": {"verbose": True}, "most_workers": 4}
        return replace(super()._start(worker), **able)

    def _build(self, job, enter):
        model = onnx.ModelProto.FromString(job.as_given())
        profile, held, inner = job.profiles[0] if job.profiles else None, [], {}
        outputs = {value.name for value in model.graph.output}
        for node in model.graph.node:
            held.append(node.name)
            if node.name not in self.fused:
                name = node.output[0]
                shown = name if name in outputs else inner.setdefault(name, f"arg{len(inner)}")
                if self.verbose or job.unfused:
                    kernel = Kernel(f"{node.op_type}_kernel", "0x1", held)
                    print(log_line(kernel, [shown]), file=sys.stderr)
                held = []
        self.fault(model, profile)
        if job.unfused:
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)

        def run(sample, timed):
            results = healthy(model, sample, profile)
            turned = {n: results[n].T for n in self.turned if n in inner and job.unfused}
            return {inner.get(n, n): x for n, x in (results | turned).items()}

        return run
