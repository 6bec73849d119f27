"""Record the calls that a working program makes to its models."""

from trt_bisect.recording.recording import Recording, unpacked
