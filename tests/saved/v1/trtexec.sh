#!/bin/sh
# It does not compare values. They go to trtexec_outputs.json.
cd "$(dirname "$0")" || exit
tensorrt_rtx --onnx=model.onnx \
  --minShapes=x:1x1x1x1 \
  --optShapes=x:1x1x1x2 \
  --maxShapes=x:1x1x1x2 \
  --shapes=x:1x1x1x1 \
  --loadInputs=flag:input_0.bin,x:input_1.bin \
  --exportOutput=trtexec_outputs.json \
  "$@"
