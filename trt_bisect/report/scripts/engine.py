"""Build and run one ONNX file with the saved settings."""

import importlib.util
from pathlib import Path
from typing import Any, Dict, List, Optional

import numpy as np

from trt_bisect.errors import RuntimeFailure
from trt_bisect.portable.cuda import NoGpu, device_names, select_device
from trt_bisect.portable.engine import BF16_BITS, Engine
from trt_bisect.portable.network import set_ranges
from trt_bisect.portable.plugins import load_plugins
from trt_bisect.portable.releases import build_plan
from trt_bisect.portable.setup import (
    add_profiles,
    create_builder,
    create_config,
    create_network,
    create_parser,
    parse_model,
    ranged_inputs,
    start_timings,
)


class StepFailed(Exception):
    """Its arguments are the step and the message."""


def installed(product: str) -> Optional[str]:
    """Name the module to import: the product that the fault was found on, or else the other."""
    return next(filter(importlib.util.find_spec, (product, "tensorrt", "tensorrt_rtx")), None)


def has_gpu() -> bool:
    """Make the first GPU current, and say whether there is one."""
    try:
        device_names()
        select_device(0)
    except NoGpu as reason:
        print(f"No GPU can be used: {reason}")
        return False
    return True


class Session:
    """TensorRT with its logger and plugins, and the settings to build with."""

    def __init__(self, trt: Any, settings: Dict[str, Any], plugins: List[str]) -> None:
        self.trt, self.settings = trt, settings
        self.logger = trt.Logger(trt.Logger.WARNING)
        self.plugins = load_plugins(trt, self.logger, plugins)
        if settings["has_hook"]:
            print("The original build also had settings made by code. Add them to build().")
        if settings.get("has_timing_cache"):
            print("The original build started from a timing cache. Copy it here as timing.cache.")

    def build(self, file: Path, case: Dict[str, Any], inputs: Dict[str, Any]) -> Any:
        """Give the serialised engine. `case` has the "profiles", and maybe "fp32_tensors"."""
        trt, builder = self.trt, create_builder(self.trt, self.logger, lambda: "see the log")
        network = create_network(trt, builder, self.settings)
        parser, model = create_parser(trt, network, self.logger, self.settings), file.read_bytes()
        if not parse_model(trt, parser, model, str(file)):
            error = parser.get_error(0) if parser.num_errors else "see the log"
            raise StepFailed("parse", str(error))  # The error itself ends with the parser.
        # An input that a profile leaves out keeps the shape or the values that it has.
        fixed = {
            name: [inputs[name].ravel().tolist() if by_value else inputs[name].shape] * 3
            for name, by_value in ranged_inputs(network).items()
        }
        profiles = [
            {**fixed, **{name: [x["min"], x["opt"], x["max"]] for name, x in each.items()}}
            for each in case["profiles"] or [{}]
        ]
        config = create_config(trt, builder, network, self.settings, case.get("fp32_tensors", {}))
        add_profiles(trt, builder, network, config, profiles, self.settings)
        set_ranges(trt, network, config, self.settings)
        saved = file.with_name("timing.cache")
        is_wanted = self.settings.get("has_timing_cache") and saved.exists()
        timings = start_timings(
            trt, config, self.settings, saved.read_bytes() if is_wanted else b""
        )
        plan = build_plan(builder, network, config)
        del timings  # The build needs it until here.
        if plan is None:
            raise StepFailed("build", "see the log")
        return plan

    def load(self, plan: Any) -> Engine:
        return Engine(self.trt, self.trt.Runtime(self.logger), plan, RuntimeFailure, self.settings)


def run(
    engine: Engine, inputs: Dict[str, Any], profile: int, specialised: Optional[bool] = None
) -> Dict[str, Any]:
    """Give the outputs by name. NumPy has no BF16, so that comes and goes as FP32."""
    fed = {
        name: np.asarray(inputs[name].view("u4") >> 16) if kind == "BF16" else inputs[name]
        for name, kind in engine.kinds(engine.inputs).items()
    }
    outputs = engine.run(fed, profile, lambda execute: execute(), specialised)
    return {
        name: np.asarray(x.astype("u4") << 16, "u4").view("f4") if x.dtype == BF16_BITS else x
        for name, x in outputs.items()
    }
