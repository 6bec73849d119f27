"""Choose what to run next. Knows nothing of TensorRT, files or HTML."""
