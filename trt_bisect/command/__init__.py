"""The parts of the `trt-bisect` command."""
