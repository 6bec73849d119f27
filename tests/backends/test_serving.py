"""The options for serving reach the build, the saved folder and its commands."""

import json

import pytest

import trt_bisect as tb
from tests.models import CASES
from trt_bisect.backends.trt import from_settings
from trt_bisect.cli import main


@pytest.mark.parametrize("option", [{"contexts": 0}, {"contexts": True}, {"cuda_graph": "yes"}])
def test_a_bad_value_is_refused(option):
    with pytest.raises(tb.BisectError, match=f"{next(iter(option))} is"):
        tb.TensorRT(**option)


def test_trtexecs_flags_are_saved_with_a_reproducer(rtx, tmp_path):
    model, folder = CASES / "axes_need_folding" / "model.onnx", tmp_path / "saved"
    flags = ["--useCudaGraph", "--streams=4", "--threads", "--no-workaround"]
    assert main([str(model), *flags, "-o", str(folder)]) == 1
    target = from_settings(json.loads((folder / "reproducer.json").read_text())["settings"])
    assert (target.cuda_graph, target.contexts) == (True, 4)
    command = (folder / "trtexec.sh").read_text()
    assert "--useCudaGraph" in command and "--infStreams=4" in command
