// cuDNN's graph API for one convolution and its epilogue, as plain loops. toolkit_test.cpp puts the
// same descriptors to the real library.
#include <cudnn_graph.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>

#include "tandem/tests/cuda/stand_in/machine.h"

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name):
// NVIDIA's names
struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace stand_in {
namespace {

// In the order that the heuristics offer them.
enum Engine : uint8_t { tensor_core, unordered, aligned, plain, engine_count };

struct Descriptor {
  cudnnBackendDescriptorType_t type;
  bool is_final = false;
  std::map<int, std::vector<int64_t>> words = {};
  std::map<int, std::vector<Descriptor>> parts = {};
  int64_t engine = 0;

  const std::vector<int64_t>& list(int name) const { return words.at(name); }
  int64_t word(int name) const { return list(name).at(0); }
  const Descriptor& part(int name) const { return parts.at(name).at(0); }
};

Descriptor& of(void* descriptor) { return *static_cast<Descriptor*>(descriptor); }

cudnnStatus_t call(const auto& body) { return answer(CUDNN_STATUS_BAD_PARAM, body); }

int64_t workspace_of(int64_t engine) { return engine == plain ? 0 : 1000; }

struct Operand {
  explicit Operand(const Descriptor& tensor)
      : size(tensor.list(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        stride(tensor.list(CUDNN_ATTR_TENSOR_STRIDES)),
        id(tensor.word(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
        alignment(tensor.word(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)),
        is_virtual(tensor.word(CUDNN_ATTR_TENSOR_IS_VIRTUAL) != 0),
        type(std::map<int64_t, cudaDataType>{{CUDNN_DATA_FLOAT, CUDA_R_32F},
                                             {CUDNN_DATA_DOUBLE, CUDA_R_64F},
                                             {CUDNN_DATA_HALF, CUDA_R_16F},
                                             {CUDNN_DATA_BFLOAT16, CUDA_R_16BF}}
                 .at(tensor.word(CUDNN_ATTR_TENSOR_DATA_TYPE))) {
    require(size.size() == 4 && stride.size() == 4 && std::ranges::min(size) > 0,
            "a tensor is empty, or not an image");
  }

  int64_t count() const { return size[0] * size[1] * size[2] * size[3]; }
  int64_t at(int64_t a, int64_t b, int64_t c, int64_t d) const {
    return (a * stride[0]) + (b * stride[1]) + (c * stride[2]) + (d * stride[3]);
  }
  bool is_packed(bool channels_last) const {
    const int64_t pixel = channels_last ? size[1] : 1;
    return stride == std::vector{count() / size[0], channels_last ? 1 : size[2] * size[3],
                                 size[3] * pixel, pixel};
  }

  std::vector<int64_t> size, stride;
  int64_t id, alignment;
  bool is_virtual;
  cudaDataType type;
};

struct Convolution {
  explicit Convolution(const std::vector<Descriptor>& operations) {
    const Descriptor& operation = operations.at(0);
    std::array<int, 4> names{CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                             CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                             CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                             CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC};
    if (operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR) {
      result = 0;
      names = {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC};
    } else if (operation.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR) {
      result = 1;
      names = {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC};
    }
    for (size_t i = 0; i < 3; ++i) tensors.emplace_back(operation.part(names[i]));
    const Descriptor& window = operation.part(names[3]);
    before = window.list(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
    stride = window.list(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
    dilation = window.list(CUDNN_ATTR_CONVOLUTION_DILATIONS);
    require(window.word(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CROSS_CORRELATION,
            "this mode would flip the filters");
    const auto& x = tensors[0].size;
    const auto& w = tensors[1].size;
    const auto& y = tensors[2].size;
    require(x[0] == y[0] && w[0] == y[1] && x[1] % w[1] == 0 && w[0] % (x[1] / w[1]) == 0,
            "the batches or the channels do not fit");
    for (size_t i = 0; i < 2; ++i) {
      const int64_t padded =
          x[2 + i] + before[i] + window.list(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS)[i];
      require(dilation[i] > 0 &&
                  y[2 + i] == ((padded - ((w[2 + i] - 1) * dilation[i]) - 1) / stride[i]) + 1,
              "the output's size does not fit");
    }
    const auto all_packed = [&](bool channels_last) {
      return std::ranges::all_of(tensors,
                                 [&](const Operand& t) { return t.is_packed(channels_last); });
    };
    require(all_packed(true) || all_packed(false), "the tensors are not all NCHW or all NHWC");
    for (size_t i = 1; i < operations.size(); ++i) add_step(operations[i]);
    require(std::ranges::none_of(tensors, &Operand::is_virtual),
            "an input or the output is virtual");
  }

  // The one pattern that has precompiled engines: perhaps a residual, a bias, and perhaps a ReLU.
  void add_step(const Descriptor& operation) {
    const Operand input(operation.part(CUDNN_ATTR_OPERATION_POINTWISE_XDESC));
    const Operand output(operation.part(CUDNN_ATTR_OPERATION_POINTWISE_YDESC));
    require(result == 2 && input.id == tensors[2].id && input.is_virtual && output.id != input.id &&
                output.size == input.size && output.stride == input.stride,
            "a step does not go on from the virtual result of the one before");
    tensors[2] = output;
    const int64_t mode = operation.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR)
                             .word(CUDNN_ATTR_POINTWISE_MODE);
    if (mode == CUDNN_POINTWISE_RELU_FWD) {
      require(bias != 0 && !has_relu, "no engine has this pattern");
      has_relu = true;
      return;
    }
    const Operand& addend =
        tensors.emplace_back(operation.part(CUDNN_ATTR_OPERATION_POINTWISE_BDESC));
    const bool is_bias = addend.id == 'b';
    require(
        mode == CUDNN_POINTWISE_ADD && bias == 0 && addend.type == tensors[0].type &&
            (is_bias ? addend.size == std::vector<int64_t>{1, input.size[1], 1, 1}
                     : residual == 0 && addend.size == input.size && addend.stride == input.stride),
        "no engine has this pattern");
    (is_bias ? bias : residual) = tensors.size() - 1;
  }

  // In the real library, only a plain engine has the note, and seldom is it the first.
  bool keeps_nan(int64_t engine) const {
    return engine == plain || (engine == aligned && tensors[1].size[1] == 3);
  }

  // Each product of two of x, w and y adds to the third.
  void run(const std::vector<Elements>& data, int64_t engine) const {
    const bool is_tf32 = engine == tensor_core && data[0].type == CUDA_R_32F;
    std::array<std::vector<double>, 3> values;
    for (size_t i = 0; i < 3; ++i) {
      values[i].resize(tensors[i].count());
      for (int64_t j = 0; j < tensors[i].count() && i != result; ++j)
        values[i][j] = is_tf32 ? rounded_to_tf32(data[i].get(j)) : data[i].get(j);
    }
    const Operand &x = tensors[0], &w = tensors[1], &y = tensors[2];
    const int64_t per_group = w.size[0] / (x.size[1] / w.size[1]);
    const std::array<int64_t, 3> steps{x.stride[1], w.stride[1], 0};
    const size_t a = (result + 1) % 3, b = (result + 2) % 3;
    for (int64_t i = 0; i < y.count(); ++i) {
      const int64_t column = i % y.size[3], row = i / y.size[3] % y.size[2];
      const int64_t k = i / y.size[3] / y.size[2] % y.size[1],
                    n = i / y.size[3] / y.size[2] / y.size[1];
      for (int64_t r = 0; r < w.size[2]; ++r) {
        for (int64_t s = 0; s < w.size[3]; ++s) {
          const int64_t top = (row * stride[0]) + (r * dilation[0]) - before[0];
          const int64_t left = (column * stride[1]) + (s * dilation[1]) - before[1];
          if (top < 0 || top >= x.size[2] || left < 0 || left >= x.size[3]) continue;
          const std::array at{x.at(n, k / per_group * w.size[1], top, left), w.at(k, 0, r, s),
                              y.at(n, k, row, column)};
          for (int64_t c = 0; c < w.size[1]; ++c)
            values[result][at[result] + (c * steps[result])] +=
                values[a][at[a] + (c * steps[a])] * values[b][at[b] + (c * steps[b])];
        }
      }
    }
    for (int64_t j = 0; j < tensors[result].count(); ++j) {
      double value = values[result][j];
      if (residual != 0) value += data[residual].get(j);
      if (bias != 0) value += data[bias].get(j / y.stride[1] % y.size[1]);
      if (has_relu && (keeps_nan(engine) ? value < 0 : !(value > 0))) value = 0;
      data[result].set(j, value);
    }
  }

  size_t result = 2, bias = 0, residual = 0;  // Among the tensors.
  bool has_relu = false;
  std::vector<Operand> tensors;
  std::vector<int64_t> before, stride, dilation;
};

Convolution convolution_of(const Descriptor& graph_holder) {
  return Convolution(graph_holder.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
                         .parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS));
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

const char* cudnnGetErrorString(cudnnStatus_t /*status*/) { return last_refusal().c_str(); }
void cudnnGetLastErrorString(char* message, size_t /*size*/) { *message = 0; }
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return call([&] { *handle = new cudnnContext; });
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return call([&] {
    if (handle->stream != nullptr) require_live(handle->stream);
    handle->stream = stream;
  });
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, void** descriptor) {
  return call([&] { *descriptor = new Descriptor{type}; });
}

cudnnStatus_t cudnnBackendDestroyDescriptor(void* descriptor) {
  return call([&] { delete &of(descriptor); });
}

cudnnStatus_t cudnnBackendSetAttribute(void* descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  return call([&] {
    require(!of(descriptor).is_final && values != nullptr,
            "the descriptor is final, or the values are null");
    const bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE ||
                         type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE;
    for (int64_t i = 0; i < count; ++i) {
      if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        require(of(descriptor)
                    .parts[name]
                    .emplace_back(of(static_cast<void* const*>(values)[i]))
                    .is_final,
                "a part is not final");
      } else if (type == CUDNN_TYPE_BOOLEAN) {
        of(descriptor).words[name].push_back(static_cast<const bool*>(values)[i] ? 1 : 0);
      } else {
        of(descriptor)
            .words[name]
            .push_back(is_wide ? static_cast<const int64_t*>(values)[i]
                               : static_cast<const int32_t*>(values)[i]);
      }
    }
  });
}

cudnnStatus_t cudnnBackendFinalize(void* descriptor) {
  return call([&] {
    Descriptor& own = of(descriptor);
    if (own.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      require(own.word(CUDNN_ATTR_OPERATIONGRAPH_HANDLE) != 0, "the handle is null");
    if (own.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
      const Descriptor& config = own.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
      own.engine = config.engine;
      require(own.word(CUDNN_ATTR_EXECUTION_PLAN_HANDLE) != 0, "the handle is null");
      if (convolution_of(config).tensors[0].alignment < 16 && own.engine != plain)
        return CUDNN_STATUS_NOT_SUPPORTED;
    }
    own.is_final = true;
    return CUDNN_STATUS_SUCCESS;
  });
}

cudnnStatus_t cudnnBackendGetAttribute(void* const descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t /*type*/, int64_t most,
                                       int64_t* count, void* values) {
  return call([&] {
    const Descriptor& own = of(descriptor);
    require(own.is_final, "the descriptor is not final");
    const auto fill = [&](int64_t i, int64_t engine) {
      Descriptor& given = of(static_cast<void**>(values)[i]);
      given = {given.type, true, {}, own.parts, engine};
    };
    *count = 1;
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
      *count = own.word(CUDNN_ATTR_ENGINEHEUR_MODE) == CUDNN_HEUR_MODE_A ? plain : 1;
      for (int64_t i = 0; i < std::min(most, *count); ++i)
        fill(i, *count == 1 ? int64_t{plain} : i);
    } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
      fill(0, own.engine);
    } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE && own.engine <= unordered) {
      *static_cast<cudnnBackendNumericalNote_t*>(values) =
          own.engine == tensor_core ? CUDNN_NUMERICAL_NOTE_TENSOR_CORE
                                    : CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE &&
               convolution_of(own).keeps_nan(own.engine)) {
      *static_cast<cudnnBackendNumericalNote_t*>(values) = CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP;
    } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
      *static_cast<int64_t*>(values) = workspace_of(own.engine);
    } else {
      *count = 0;
    }
  });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, void* plan, void* pack) {
  return call([&] {
    require(of(plan).is_final && of(pack).is_final, "the plan or the pack is not final");
    const Convolution convolution =
        convolution_of(of(plan).part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG));
    const std::vector<int64_t>& ids = of(pack).list(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    std::vector<Elements> data(convolution.tensors.size());
    require(ids.size() == data.size(), "the pack does not list the graph's tensors");
    for (size_t i = 0; i < data.size(); ++i) {
      const Operand& tensor = convolution.tensors[i];
      const int64_t address = of(pack)
                                  .list(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
                                  .at(std::ranges::find(ids, tensor.id) - ids.begin());
      require(address % tensor.alignment == 0, "a tensor is less aligned than its descriptor says");
      data[i] = {tensor.type, memory_at(std::bit_cast<void*>(address),
                                        tensor.count() * Elements::size_of(tensor.type))};
    }
    const int64_t engine = of(plan).engine;
    const int64_t workspace = of(pack).word(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
    require(workspace % 16 == 0, "the workspace is not aligned");
    std::byte* scratch = engine == plain
                             ? nullptr
                             : memory_at(std::bit_cast<void*>(workspace), workspace_of(engine));
    ++counts().convolutions;
    enqueue(handle->stream, [=] {
      std::fill_n(scratch, workspace_of(engine), std::byte{0xff});
      convolution.run(data, engine);
    });
  });
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
