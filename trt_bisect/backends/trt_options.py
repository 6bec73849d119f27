"""Apply the user's options to whichever TensorRT is installed, or say what it lacks."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trt_bisect.errors import BisectError

if TYPE_CHECKING:
    from trt_bisect.backends.trt import TensorRT

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_PRECISION_ALTERNATIVES = {
    "fp16": "Convert the model to FP16 instead, for example with ModelOpt's AutoCast.",
    "bf16": "Convert the model to BF16 instead, or use TensorRT 10.",
    "int8": "Quantise the model with Q/DQ nodes instead; they need no flag here.",
}


def workspace_bytes(size: float | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d*)?)\s*(?:([KMG])(?:I?B)?|(B))?", str(size).strip().upper())
    if not found:
        raise BisectError(f"The workspace {size!r} is not a size. Give MiB, or text such as '20G'.")
    return int(float(found[1]) * _UNITS[found[2] or found[3] or "M"])


def is_rtx(trt: Any) -> bool:
    return "rtx" in trt.__name__


def is_legacy(trt: Any) -> bool:
    return not is_rtx(trt) and _major(trt) < 10


def product(trt: Any) -> str:
    return f"{'TensorRT-RTX' if is_rtx(trt) else 'TensorRT'} {trt.__version__}"


def network_flags(trt: Any, options: "TensorRT") -> int:
    flags = trt.NetworkDefinitionCreationFlag
    always_typed = is_rtx(trt) or _major(trt) >= 11
    if options.strongly_typed is False and always_typed:
        raise _lacks(trt, "weak typing", "Drop strongly_typed=False, or use TensorRT 10.")
    result = 0
    if is_legacy(trt):
        result |= 1 << int(flags.EXPLICIT_BATCH)
    if options.strongly_typed and not always_typed:
        if not hasattr(flags, "STRONGLY_TYPED"):
            raise _lacks(trt, "strong typing", "Use fp16=True, or TensorRT 10 or later.")
        result |= 1 << int(flags.STRONGLY_TYPED)
    return result


def apply(trt: Any, options: "TensorRT", config: Any) -> None:
    for name, alternative in _PRECISION_ALTERNATIVES.items():
        if getattr(options, name):
            # Some TensorRT-RTX releases list these flags but ignore them.
            if is_rtx(trt) or not hasattr(trt.BuilderFlag, name.upper()):
                raise _lacks(trt, f"the {name.upper()} flag", alternative)
            config.set_flag(getattr(trt.BuilderFlag, name.upper()))
    if options.tf32 is not None:
        (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.workspace is not None:
        limit = workspace_bytes(options.workspace)
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, limit)
    if options.optimization_level is not None:
        if not hasattr(config, "builder_optimization_level"):
            raise _lacks(trt, "optimisation levels", "Drop the option, or use 8.6 or later.")
        config.builder_optimization_level = options.optimization_level
    if options.tactic_sources is not None:
        mask = _tactic_mask(trt, options.tactic_sources, config.get_tactic_sources())
        # The call also returns False when nothing changes, so read the setting back.
        config.set_tactic_sources(mask)
        if config.get_tactic_sources() != mask:
            raise _lacks(trt, f"the tactic sources {options.tactic_sources}", "Drop the option.")


def _tactic_mask(trt: Any, names: Sequence[str], default: int) -> int:
    known = trt.TacticSource.__members__
    relative = bool(names) and all(name.startswith(("+", "-")) for name in names)
    mask = default if relative else 0
    for name in names:
        plain = name.strip().lstrip("+-").upper().replace("CUBLASLT", "CUBLAS_LT")
        if plain not in known:
            raise _lacks(trt, f"the tactic source {name!r}", f"Choose from {list(known)}.")
        bit = 1 << int(known[plain])
        mask = mask & ~bit if name.startswith("-") else mask | bit
    return mask


def _major(trt: Any) -> int:
    return int(trt.__version__.split(".")[0])


def _lacks(trt: Any, feature: str, alternative: str) -> BisectError:
    return BisectError(f"{product(trt)} does not have {feature}. {alternative}")
