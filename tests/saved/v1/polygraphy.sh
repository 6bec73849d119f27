#!/bin/sh
cd "$(dirname "$0")" || exit
export POLYGRAPHY_USE_TENSORRT_RTX="${POLYGRAPHY_USE_TENSORRT_RTX:-1}"
polygraphy run model.onnx --trt \
  --tf32 \
  --trt-min-shapes 'x:[1,1,1,1]' \
  --trt-opt-shapes 'x:[1,1,1,2]' \
  --trt-max-shapes 'x:[1,1,1,2]' \
  --load-inputs polygraphy_inputs.json \
  --load-outputs polygraphy_outputs.json --infinities-compare-equal \
  --atol 1.5e-05 --rtol 0 \
  "$@"
