#include "tandem/ops/cuda/conv_plan.h"

#include "tandem/ops/internal/rules.h"

namespace tandem::cuda_backend {
namespace {

constexpr std::array<int64_t, 5> tensor_ids{'x', 'w', 'y', 'b', 'z'};

// Builds one descriptor.
class Builder {
 public:
  explicit Builder(cudnnBackendDescriptorType_t type) {
    void* made = nullptr;
    check(cudnnBackendCreateDescriptor(type, &made), "cudnnBackendCreateDescriptor");
    descriptor = Descriptor(made, cudnnBackendDestroyDescriptor);
  }

  Builder& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
               const void* values) {
    check(cudnnBackendSetAttribute(descriptor.get(), name, type, count, values),
          "cudnnBackendSetAttribute");
    return *this;
  }
  template <class T>
  Builder& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    return set(name, type, 1, static_cast<const void*>(&value));
  }
  Builder& set(cudnnBackendAttributeName_t name, const Dims& values) {
    return set(name, CUDNN_TYPE_INT64, values.size(), values.begin());
  }
  Builder& set(cudnnBackendAttributeName_t name, const Descriptor& part) {
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
  }

  bool try_finish() const { return cudnnBackendFinalize(descriptor.get()) == CUDNN_STATUS_SUCCESS; }
  Descriptor finish() const {
    check(cudnnBackendFinalize(descriptor.get()), "describing a convolution");
    return descriptor;
  }

  Descriptor descriptor;
};

int64_t get(const Descriptor& descriptor, cudnnBackendAttributeName_t name,
            cudnnBackendAttributeType_t type, int64_t most, void* values) {
  int64_t count = 0;
  check(cudnnBackendGetAttribute(descriptor.get(), name, type, most, &count, values),
        "cudnnBackendGetAttribute");
  return std::min(count, most);
}

cudnnDataType_t data_type(DType dtype) {
  if (dtype == f64) return CUDNN_DATA_DOUBLE;
  return dtype == f32 ? CUDNN_DATA_FLOAT : dtype == f16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
}

// cuDNN tells the layout from the strides, so those of axes of size 1 are filled in too.
Descriptor tensor_of(const ConvProblem& problem, const Shape& shape, int64_t id, int64_t alignment,
                     bool is_virtual = false) {
  Strides strides = shape;
  int64_t stride = 1;
  for (int i = 3; i >= 0; --i)
    strides[problem.order[i]] = std::exchange(stride, stride * shape[problem.order[i]]);
  return Builder(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
           data_type(is_virtual ? compute_dtype(problem.dtype) : problem.dtype))
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_virtual)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, Dims{id})
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Dims{alignment})
      .finish();
}

Descriptor convolution_of(const ConvProblem& problem) {
  const Window& window = problem.attrs.window;
  return Builder(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE,
           data_type(compute_dtype(problem.dtype)))
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Dims{2})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Dims{window.padding.top, window.padding.left})
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Dims{window.padding.bottom, window.padding.right})
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, Dims{window.dilation.height, window.dilation.width})
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Dims{window.stride.height, window.stride.width})
      .finish();
}

struct Direction {
  cudnnBackendDescriptorType_t type;
  std::array<cudnnBackendAttributeName_t, 4> parts;  // x, w, y and the convolution.
  cudnnBackendAttributeName_t alpha, beta;
};

// By the role of the op's output.
constexpr std::array<Direction, 3> directions{{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC},
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC},
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC},
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
}};

Descriptor operation_of(const ConvProblem& problem, std::span<const Descriptor> parts) {
  const Direction& direction = directions[problem.roles()[2]];
  Builder operation(direction.type);
  for (size_t i = 0; i < direction.parts.size(); ++i) operation.set(direction.parts[i], parts[i]);
  if (problem.dtype == f64)
    return operation.set(direction.alpha, CUDNN_TYPE_DOUBLE, 1.0)
        .set(direction.beta, CUDNN_TYPE_DOUBLE, 0.0)
        .finish();
  return operation.set(direction.alpha, CUDNN_TYPE_FLOAT, 1.F)
      .set(direction.beta, CUDNN_TYPE_FLOAT, 0.F)
      .finish();
}

// Appends those that lead from the convolution's result to y. `parts` keeps what they are made of.
void add_epilogue(const ConvProblem& problem, const ConvEpilogue& epilogue, int64_t alignment,
                  std::vector<Descriptor>& parts, std::vector<Descriptor>& operations) {
  const Shape& shape = problem.shapes[2];
  Descriptor value = parts[2];
  const auto add_step = [&](cudnnPointwiseMode_t mode, const Descriptor& operand, bool is_last) {
    const Descriptor step =
        Builder(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
            .set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
            .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
            .finish();
    const Descriptor result = tensor_of(
        problem, shape, is_last ? tensor_ids[2] : std::ssize(operations) + 1, alignment, !is_last);
    Builder operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, step)
        .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, std::exchange(value, result))
        .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result)
        .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, CUDNN_TYPE_FLOAT, 1.F)
        .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, CUDNN_TYPE_FLOAT, 1.F);
    if (operand) operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, operand);
    operations.push_back(operation.finish());
    parts.insert(parts.end(), {step, operand, result});
  };
  const bool has_relu = epilogue.relu != ConvEpilogue::Relu::none;
  if (epilogue.has_residual)
    add_step(CUDNN_POINTWISE_ADD, tensor_of(problem, shape, tensor_ids[4], alignment), false);
  add_step(CUDNN_POINTWISE_ADD, tensor_of(problem, {1, shape[1], 1, 1}, tensor_ids[3], alignment),
           !has_relu);
  if (has_relu) add_step(CUDNN_POINTWISE_RELU_FWD, nullptr, true);
}

// Appends it to `parts`, after all that it is made of.
Descriptor graph_of(const ConvProblem& problem, cudnnHandle_t handle, int64_t alignment,
                    std::vector<Descriptor>& parts) {
  for (size_t role = 0; role < problem.shapes.size(); ++role) {
    const bool is_virtual = role == 2 && problem.epilogue;
    parts.push_back(tensor_of(problem, problem.shapes[role], is_virtual ? 1 : tensor_ids[role],
                              alignment, is_virtual));
  }
  parts.push_back(convolution_of(problem));
  std::vector operations{operation_of(problem, parts)};
  if (problem.epilogue) add_epilogue(problem, *problem.epilogue, alignment, parts, operations);
  std::vector<void*> raw;
  raw.reserve(operations.size());
  for (const Descriptor& operation : operations) raw.push_back(parts.emplace_back(operation).get());
  Builder graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(raw),
            static_cast<const void*>(raw.data()));
  if (handle != nullptr) graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle);
  return parts.emplace_back(graph.finish());
}

// The best first.
std::vector<Descriptor> engine_configs(const Descriptor& heuristic) {
  int64_t count = 0;
  check(cudnnBackendGetAttribute(heuristic.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                 CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count, nullptr),
        "counting a convolution's engines");
  std::vector<Descriptor> configs;
  std::vector<void*> raw;
  raw.reserve(count);
  for (int64_t i = 0; i < count; ++i)
    raw.push_back(
        configs.emplace_back(Builder(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).descriptor).get());
  if (count != 0)
    configs.resize(get(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                       count, static_cast<void*>(raw.data())));
  return configs;
}

bool is_forbidden(cudnnBackendNumericalNote_t note, const ConvProblem& problem) {
  const Settings& settings = problem.settings;
  const Shape& filter = problem.shapes[1];
  switch (note) {
    case CUDNN_NUMERICAL_NOTE_TENSOR_CORE: return problem.dtype == f32 && !settings.tf32;
    case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC: return settings.deterministic;
    // As on the CPU, only where there are channels enough to repay its rounding.
    case CUDNN_NUMERICAL_NOTE_WINOGRAD:
      return !settings.winograd || std::min(filter[0], filter[1]) < 16;
    case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
    case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
    case CUDNN_NUMERICAL_NOTE_FFT: return true;
    default: return false;
  }
}

struct Manners {
  bool obeys_settings, keeps_nan;
};

Manners manners_of(const Descriptor& config, const ConvProblem& problem) {
  const Descriptor engine = Builder(CUDNN_BACKEND_ENGINE_DESCRIPTOR).descriptor;
  void* raw = engine.get();
  get(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
      static_cast<void*>(&raw));
  std::array<cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_TYPE_COUNT> notes{};
  const int64_t count = get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                            notes.size(), notes.data());
  std::array<cudnnBackendBehaviorNote_t, CUDNN_BEHAVIOR_NOTE_TYPE_COUNT> habits{};
  const int64_t habit_count = get(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                                  habits.size(), habits.data());
  // An engine that is compiled at run time would add seconds to a first call.
  return {
      std::none_of(notes.begin(), notes.begin() + count,
                   [&](auto note) { return is_forbidden(note, problem); }) &&
          std::count(habits.begin(), habits.begin() + habit_count,
                     CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0,
      std::count(notes.begin(), notes.begin() + count, CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP) != 0};
}

}  // namespace

void check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> reason{};
  cudnnGetLastErrorString(reason.data(), reason.size());
  fail("cuda: {} failed: {} {}", call, cudnnGetErrorString(status), reason.data());
}

// The order is that of the image that comes in or goes out, and the filters follow it.
ConvProblem::ConvProblem(const KernelRequest& request)
    : op(&request.op),
      attrs(request.attrs.as<ConvAttrs>()),
      settings(request.settings),
      dtype(request.outputs[0].dtype()),
      device(request.outputs[0].device()),
      order(detail::image_order(request.inputs[0])) {
  const std::array<const Spec*, 3> given{&request.inputs[0], &request.inputs[1],
                                         &request.outputs[0]};
  for (size_t i = 0; i < given.size(); ++i) shapes[roles()[i]] = given[i]->shape();
}

std::array<size_t, 3> ConvProblem::roles() const {
  if (op == &ops::conv2d) return {0, 1, 2};
  if (op == &ops::conv2d_input_gradient) return {2, 1, 0};
  return {0, 2, 1};
}

Spec ConvProblem::spec(size_t role) const {
  return Spec::in_order(dtype, shapes[role], order, device);
}

ConvPlan::ConvPlan(const ConvProblem& problem, const PlanTarget& target, int64_t alignment,
                   int64_t max_workspace_bytes) {
  const Descriptor graph = graph_of(problem, target.handle, alignment, parts_);
  Descriptor device;
  if (target.handle == nullptr) {
    device =
        parts_.emplace_back(Builder(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
                                .set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                     std::ssize(target.device_json), target.device_json.data())
                                .finish());
  }
  const bool must_keep_nan =
      problem.epilogue && problem.epilogue->relu == ConvEpilogue::Relu::keeps_nan;
  for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    if (problem.epilogue && mode == CUDNN_HEUR_MODE_FALLBACK) break;
    Builder heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
    if (device) heuristic.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, device);
    if (!heuristic.try_finish()) continue;
    for (const Descriptor& config : engine_configs(heuristic.descriptor)) {
      const Manners manners = manners_of(config, problem);
      if (!manners.obeys_settings) continue;
      if (must_keep_nan && !manners.keeps_nan) break;
      Builder plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
      if (device) {
        plan.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, device);
      } else {
        plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, target.handle);
      }
      if (!plan.try_finish()) continue;
      get(plan.descriptor, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
          &workspace_bytes_);
      if (workspace_bytes_ > max_workspace_bytes) continue;
      parts_.push_back(config);
      plan_ = plan.descriptor;
      return;
    }
  }
  fail("{}: cuDNN has no engine for the image {} and the filters {}{}", problem.op->name,
       problem.spec(0), problem.spec(1),
       problem.settings.deterministic ? "; set_deterministic(false) allows more" : "");
}

void ConvPlan::run(cudnnHandle_t handle, std::span<const void* const> addresses,
                   void* workspace) const {
  const Descriptor pack =
      Builder(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
          .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, std::ssize(addresses),
               static_cast<const void*>(addresses.data()))
          .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, std::ssize(addresses),
               tensor_ids.data())
          .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
          .finish();
  check(cudnnBackendExecute(handle, plan_.get(), pack.get()), "cudnnBackendExecute");
}

}  // namespace tandem::cuda_backend
