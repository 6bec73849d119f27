"""Inputs give the same samples however people hold them."""

import io
import json
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import trt_bisect as tb
from tests.models import chain, normal, parse
from trt_bisect.loading.case import load_case
from trt_bisect.loading.samples import Recipe

IMAGE, IDS = "scope/image:0", "onnx::Gather_1"
SAMPLE = {IMAGE: normal(2, 3), IDS: np.array([4, 0, -1])}
MODEL = parse(
    "(float[n, 3] a, int64[3] b) => (float[n, 3] y, int64[3] z) { y = Neg(a) z = Abs(b) }"
)
for value, node, name in zip(MODEL.graph.input, MODEL.graph.node, SAMPLE, strict=True):
    value.name = node.input[0] = name
AS_JSON = json.dumps({name: x.tolist() for name, x in SAMPLE.items()}, indent=1)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(name, data):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(data)
    return name


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def npz(*arrays, **named):
    np.savez_compressed("inputs.npz", *arrays, **named)
    return Path("inputs.npz")


def each(change):
    return {name: change(array) for name, array in SAMPLE.items()}


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def data_set(folder="test_data_set_0", names=SAMPLE):
    for number, (name, array) in enumerate(zip(names, SAMPLE.values(), strict=True)):
        tensor = numpy_helper.from_array(array, name)
        written(f"{folder}/input_{number}.pb", tensor.SerializeToString())
    return folder


def by_polygraphy(samples):
    pytest.importorskip("polygraphy.json").save_json(samples, "inputs.json")
    return "inputs.json"


def raw_files(ids=np.int64):
    image, tokens = SAMPLE[IMAGE].tobytes(), SAMPLE[IDS].astype(ids).tobytes()
    return {IMAGE: written("a.dat", image), IDS: written("b", tokens)}


class OnAGpu:
    """Like CuPy's arrays, it refuses to become a NumPy array by itself."""

    def __init__(self, array):
        self.get, self.__cuda_array_interface__ = array.copy, {}

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")


FORMS = {
    "dict": lambda: SAMPLE,
    "list of one sample": lambda: [SAMPLE],
    "in the model's order": lambda: list(SAMPLE.values()),
    "nested lists": lambda: each(np.ndarray.tolist),
    "float64": lambda: each(lambda x: x.astype(np.float64)),
    "big-endian": lambda: each(lambda x: x.astype(x.dtype.newbyteorder())),
    "non-contiguous": lambda: each(lambda x: np.repeat(x, 2, -1)[..., ::2]),
    "Fortran order": lambda: each(np.asfortranarray),
    "read-only": lambda: each(read_only),
    "PyTorch": lambda: each(pytest.importorskip("torch").tensor),
    "like CuPy": lambda: each(OnAGpu),
    "npz": lambda: npz(**SAMPLE),
    "npz without names": lambda: npz(*SAMPLE.values()),
    "opened npz": lambda: np.load(io.BytesIO(npz(**SAMPLE).read_bytes())),
    "an npy each": lambda: each(lambda x: written(f"{x.dtype}.npy", npy(x))),
    "JSON": lambda: written("x.json", AS_JSON.encode()),
    "JSON with BOM and CRLF": lambda: written(
        "X.JSON", AS_JSON.replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "JSON from PowerShell": lambda: written("x.json", AS_JSON.encode("utf-16")),
    "Polygraphy's JSON": lambda: by_polygraphy([SAMPLE]),
    "test_data_set": data_set,
    "test_data_set without names": lambda: data_set(names=["", ""]),
    "raw files": raw_files,
    "raw files for TensorRT 8": lambda: raw_files(np.int32),
    "raw files with shapes": lambda: Recipe({IMAGE: (2, 3)}, raw_files()),
    "bytes": lambda: each(np.ndarray.tobytes),
}


def assert_is_the_sample(found):
    assert found.keys() == SAMPLE.keys()
    for name, array in SAMPLE.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
        assert found[name].flags.c_contiguous and not np.shares_memory(found[name], array)


@pytest.mark.parametrize("form", FORMS)
def test_one_sample(form):
    case = load_case(MODEL, FORMS[form]())
    (sample,) = case.samples
    assert_is_the_sample(sample)
    assert not any("rounded" in note for note in case.notes)


@pytest.mark.gpu
def test_cupy():
    assert_is_the_sample(load_case(MODEL, each(pytest.importorskip("cupy").array)).samples[0])


@pytest.mark.parametrize(
    "form",
    [
        lambda: [SAMPLE, SAMPLE],
        lambda: [npz(**SAMPLE), data_set()],
        lambda: by_polygraphy([SAMPLE, SAMPLE]),
        lambda: written("x.json", f"[{AS_JSON}, {AS_JSON}]".encode()),
        lambda: Path(data_set("m/test_data_set_0") and data_set("m/test_data_set_1")).parent,
    ],
)
def test_two_samples(form):
    first, second = load_case(MODEL, form()).samples
    assert_is_the_sample(first)
    assert_is_the_sample(second)


def test_a_lone_input_needs_no_name():
    x = normal(2, 8)
    files = {
        "x.npy": npy(x),
        "x.bin": x.tobytes(),
        "x.pb": numpy_helper.from_array(x).SerializeToString(),
        "x.json": json.dumps(x.tolist()).encode(),
    }
    for given in (x, *(written(name, data) for name, data in files.items())):
        np.testing.assert_array_equal(load_case(chain(), given).samples[0]["x"], x, strict=True)


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs /dev/fd")
@pytest.mark.parametrize("form", [npy, lambda x: npz(x=x).read_bytes(), np.ndarray.tobytes])
def test_an_input_from_a_pipe(form):
    x, (reading, writing) = normal(2, 8), os.pipe()
    os.write(writing, form(x))
    os.close(writing)
    with os.fdopen(reading):
        (sample,) = load_case(chain(), f"/dev/fd/{reading}").samples
    np.testing.assert_array_equal(sample["x"], x, strict=True)


def test_pytorch_tensors_that_numpy_cannot_take():
    torch, x = pytest.importorskip("torch"), normal(2, 8).astype(ml_dtypes.bfloat16).astype("f")
    for given in (torch.tensor(x, requires_grad=True), torch.tensor(x).bfloat16()):
        np.testing.assert_array_equal(load_case(chain(), given).samples[0]["x"], x, strict=True)


def test_an_input_without_a_file_is_generated_as_in_trtexec():
    case = load_case(MODEL, Recipe({IMAGE: (5, 3)}, {IDS: raw_files()[IDS]}))
    assert case.samples[0][IMAGE].shape == (5, 3)
    assert case.samples[0][IDS].tolist() == [4, 0, -1]
    assert f"['{IMAGE}'] were generated" in case.notes[0]


def test_polygraphys_saved_outputs_can_be_compared():
    comparator, x = pytest.importorskip("polygraphy.comparator"), normal(2, 8)
    results = comparator.RunResults()
    for runner, y in (("onnxrt-runner", x), ("trt-runner", -x)):
        results.append((runner, [comparator.IterationResult({"t0": y})]))
    results.save("outputs.json")
    tb.assert_match(tb.compare(chain(1), by_polygraphy([{"x": x}]), outputs="outputs.json"))


class Bomb:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def huge_header():
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**20, 2**20)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.pt", pickle.dumps(Bomb()), "never opened"),
        ("x.npy", pickle.dumps(Bomb()), "plain arrays"),
        ("x.npy", npy(np.array([Bomb()]), allow_pickle=True), "plain arrays"),
        ("x.json", b'[{"x": {"polygraphy_class": "Tensor", "tensor": ""}}]', "never opened"),
        ("x.npy", b"", "not a whole"),
        ("x.npy", npy(normal(2, 8))[:-3], "not a whole"),
        ("x.npy", huge_header(), "the limit is"),
        ("x.npz", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("x.json", b'{"x": [[1, 2', "not whole JSON"),
        ("x.json", b"[" * 100_000, "not whole JSON"),
        ("x.json", b'{"x": [[1], [1, 2]]}', "not an array"),
        ("x.json", b'{"x": 1, "x": 2}', "same key twice"),
        ("x.json", b'{"x": "other.npy"}', "holds text"),
        ("x.json", b'{"x": [[1, null]]}', "holds objects or nulls"),
        ("x.pb", b"\xff\xff", "not a whole ONNX tensor"),
        ("x.bin", bytes(63), "63 raw bytes"),
        ("x.png", bytes(64), "not clear what"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file(name, data, message):
    with pytest.raises(tb.BisectError, match=message):
        load_case(chain(), written(name, data))
    assert not Path("unpickled").exists()


def test_an_image_of_bytes_is_not_converted_silently():
    (note,) = load_case(chain(1, "3, 2, 2"), np.full((3, 2, 2), 200, np.uint8)).notes
    assert "from uint8 to float32, with no scaling" in note


def test_nested_lists_are_values_or_samples_by_their_depth():
    x = normal(2, 8)
    for source, count in ((x.tolist(), 1), ([x.tolist()] * 3, 3)):
        samples = load_case(chain(1), source, None).samples
        assert [each["x"].tolist() for each in samples] == [x.tolist()] * count
    values = [array.tolist() for array in SAMPLE.values()]
    for source, count in ((values, 1), ([SAMPLE[IMAGE], values[1]], 1), ([values] * 2, 2)):
        samples = load_case(MODEL, source, None).samples
        assert [[x.tolist() for x in each.values()] for each in samples] == [values] * count
