"""Take a PyTorch module for a model. Only the user's process imports PyTorch, and only for one."""

from trt_bisect.pytorch.exporting import Exported, example_for, export, fingerprint, is_module
from trt_bisect.pytorch.verifying import verify
