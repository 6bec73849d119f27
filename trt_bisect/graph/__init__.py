"""Pure ONNX edits. Nothing here runs a model or changes one that it is given."""
