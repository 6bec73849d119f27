import numpy as np

from tests.rewrites.draws import Drawn, Weight, fed, floats, pick, random_shape
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import normalisations


def batch(rng, least_rank=3, most_rank=5):
    return floats(
        rng,
        [pick(rng, 0, 1, 2, 3), *rng.integers(2, 5, most_rank)][
            : rng.integers(least_rank, most_rank + 1)
        ],
    )


def weights(rng, shape, dtype, count=2):
    arrays = (np.abs(floats(rng, shape, dtype)) for _ in range(count))
    return [pick(rng, each, Weight(each)) for each in arrays]


@checks(normalisations.layer_norm_spelled_out, normalisations.rms_norm_spelled_out)
def test_layer_norms(rng):
    x = batch(rng, 2, 4)
    axis = int(rng.integers(1, x.ndim)) - pick(rng, 0, x.ndim)
    operands = [fed(rng, x), *weights(rng, x.shape[axis:], x.dtype, pick(rng, 1, 2))]
    settings = {"axis": axis, "epsilon": pick(rng, 1e-3, 0.1)}
    if rng.random() < 0.4:
        return Drawn("RMSNormalization", operands[:2], settings, 23)
    return Drawn("LayerNormalization", operands, settings, pick(rng, 17, 21), pick(rng, 1, 3))


@checks(normalisations.group_norm_spelled_out, normalisations.group_norm_as_instance_norm)
def test_group_norm(rng):
    opset, groups = pick(rng, 18, 21, 23), pick(rng, 1, 2, 3, 6)
    x = floats(rng, [pick(rng, 1, 2), 6, *rng.integers(2, 5, pick(rng, 1, 2, 3))])
    operands = [fed(rng, x), *weights(rng, groups if opset == 18 else 6, x.dtype)]
    settings = {"num_groups": groups, "epsilon": pick(rng, 1e-3, 0.1)}
    return Drawn("GroupNormalization", operands, settings, opset, atol=1e-4)


@checks(normalisations.instance_norm_spelled_out, normalisations.batch_norm_spelled_out)
def test_norms_by_channel(rng):
    op, count = pick(rng, ("InstanceNormalization", 2), ("BatchNormalization", 4))
    x = batch(rng, 3 if count == 2 else 2)
    operands = [fed(rng, x), *weights(rng, x.shape[1], x.dtype, count)]
    return Drawn(op, operands, {"epsilon": pick(rng, 1e-3, 0.1)}, pick(rng, 11, 15, 22))


@checks(normalisations.batch_norm_in_training)
def test_batch_norm_in_training(rng):
    x = floats(rng, rng.integers(2, 5, pick(rng, 2, 3, 4)))
    operands = [fed(rng, x), *weights(rng, x.shape[1], x.dtype, 4)]
    settings = {"training_mode": 1, "momentum": pick(rng, None, 0.3), "epsilon": 1e-2}
    return Drawn("BatchNormalization", operands, settings, pick(rng, 15, 22), 3, by_evaluator=True)


@checks(normalisations.mean_variance_norm_spelled_out)
def test_mean_variance_norm(rng):
    x, axes = floats(rng, rng.integers(3, 5, 4)), pick(rng, None, [2, 3], [1, 2, 3])
    return Drawn("MeanVarianceNormalization", [fed(rng, x)], {"axes": axes}, pick(rng, 11, 13, 18))


@checks(normalisations.lp_norm_spelled_out)
def test_lp_norm(rng):
    x = floats(rng, random_shape(rng)) * pick(rng, 0, 1, 1, 300)
    settings = {"axis": int(rng.integers(-x.ndim, x.ndim)), "p": pick(rng, None, 1, 2)}
    return Drawn("LpNormalization", [fed(rng, x)], settings, pick(rng, 11, 18, 22))


@checks(normalisations.lrn_spelled_out)
def test_lrn(rng):
    settings = {"size": pick(rng, 1, 3, 5), "alpha": 0.5, "beta": pick(rng, None, 0.4)}
    settings["bias"] = pick(rng, None, 2.0)
    return Drawn("LRN", [fed(rng, batch(rng, 4, 4))], settings, pick(rng, 11, 13, 21))


@checks(normalisations.softmax_spelled_out, normalisations.softmax_from_log)
def test_softmax(rng):
    x = floats(rng, random_shape(rng, 2)) * pick(rng, 1, 100)
    settings = {"axis": pick(rng, None, int(rng.integers(-x.ndim, x.ndim)))}
    return Drawn(pick(rng, "Softmax", "LogSoftmax"), [fed(rng, x)], settings, pick(rng, 11, 13, 18))
