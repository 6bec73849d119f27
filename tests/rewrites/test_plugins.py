from tests.rewrites.draws import Drawn, Weight, fed, floats, pick
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import plugins


@checks(plugins.plugin_in_standard_ops)
def test_a_plugin(rng):
    dtype = pick(rng, "f4", "f2")
    operands = [fed(rng, floats(rng, (2, 6, 3, 4), dtype))]
    operands += (Weight(floats(rng, (6,), dtype)) for _ in range(2))
    settings, opset = {"num_groups": pick(rng, 2, 3)}, pick(rng, 11, 13, 18)
    return Drawn("GroupNormalizationPlugin", operands, settings, opset, domain="TRT")
