// A TensorRT plugin with a deliberate fault, for test_own_plugin_gpu.py.
// It should give limit * tanh(x / limit). It works on whole groups of four elements, and leaves
// the rest as they came, as a vectorised kernel that forgets its tail does.
#include <NvInfer.h>
#include <cuda.h>

#include <cmath>
#include <cstring>
#include <vector>

using namespace nvinfer1;

namespace {

class SoftClip : public IPluginV2DynamicExt {
 public:
  explicit SoftClip(float limit) : limit_(limit) {}

  // It computes on the host, so that it needs no CUDA compiler.
  int enqueue(PluginTensorDesc const* given, PluginTensorDesc const*, void const* const* inputs,
              void* const* outputs, void*, cudaStream_t stream) noexcept override {
    size_t count = 1;
    for (int axis = 0; axis < given->dims.nbDims; ++axis) count *= given->dims.d[axis];
    std::vector<float> values(count);
    size_t const bytes = count * sizeof(float);
    if (cuMemcpyDtoHAsync(values.data(), CUdeviceptr(*inputs), bytes, stream)) return 1;
    if (cuStreamSynchronize(stream)) return 1;
    for (size_t n = 0; n < count / 4 * 4; ++n) values[n] = limit_ * std::tanh(values[n] / limit_);
    if (cuMemcpyHtoDAsync(CUdeviceptr(*outputs), values.data(), bytes, stream)) return 1;
    return cuStreamSynchronize(stream);
  }

  bool supportsFormatCombination(int place, PluginTensorDesc const* all, int, int) noexcept override {
    return all[place].type == DataType::kFLOAT && all[place].format == TensorFormat::kLINEAR;
  }
  DimsExprs getOutputDimensions(int, DimsExprs const* inputs, int, IExprBuilder&) noexcept override {
    return *inputs;
  }
  DataType getOutputDataType(int, DataType const*, int) const noexcept override { return DataType::kFLOAT; }
  void configurePlugin(DynamicPluginTensorDesc const*, int, DynamicPluginTensorDesc const*, int) noexcept override {}
  size_t getWorkspaceSize(PluginTensorDesc const*, int, PluginTensorDesc const*, int) const noexcept override { return 0; }
  IPluginV2DynamicExt* clone() const noexcept override { return new SoftClip(limit_); }
  char const* getPluginType() const noexcept override { return "SoftClip"; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  void setPluginNamespace(char const*) noexcept override {}
  int getNbOutputs() const noexcept override { return 1; }
  int initialize() noexcept override { return 0; }
  void terminate() noexcept override {}
  void destroy() noexcept override { delete this; }
  size_t getSerializationSize() const noexcept override { return sizeof limit_; }
  void serialize(void* buffer) const noexcept override { std::memcpy(buffer, &limit_, sizeof limit_); }

 private:
  float limit_;
};

class Creator : public IPluginCreator {
 public:
  IPluginV2* createPlugin(char const* name, PluginFieldCollection const* given) noexcept override {
    return deserializePlugin(name, given->fields->data, sizeof(float));
  }
  IPluginV2* deserializePlugin(char const*, void const* data, size_t) noexcept override {
    float limit;
    std::memcpy(&limit, data, sizeof limit);
    return new SoftClip(limit);
  }
  PluginFieldCollection const* getFieldNames() noexcept override { return &fields_; }
  char const* getPluginName() const noexcept override { return "SoftClip"; }
  char const* getPluginVersion() const noexcept override { return "1"; }
  char const* getPluginNamespace() const noexcept override { return ""; }
  void setPluginNamespace(char const*) noexcept override {}

 private:
  PluginField limit_{"limit", nullptr, PluginFieldType::kFLOAT32, 1};
  PluginFieldCollection fields_{1, &limit_};
};

}  // namespace

REGISTER_TENSORRT_PLUGIN(Creator);
