// Matmul through cuBLASLt. Its matrices are column-major, so a row-major C = A B is computed as
// C^T = B^T A^T: our B is its first operand.
#include "tandem/ops/matmul.h"

#include <cublasLt.h>

#include <map>

#include "tandem/ops/cuda/contraction.h"
#include "tandem/ops/internal/primitives.h"

namespace tandem::cuda_backend {
namespace {

constexpr int64_t max_workspace_bytes = int64_t{32} << 20;

void check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail("cuda: {} failed: {}", call, cublasLtGetStatusString(status));
}

struct Cublas {
  Cublas() { check(cublasLtCreate(&handle), "cublasLtCreate"); }
  cublasLtHandle_t handle = nullptr;
};

using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Description = Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Preference = Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

// The attributes' types are fixed, so each call names one.
template <class T, class Owner>
void set(const Owner& owner, auto name, std::type_identity_t<T> value) {
  constexpr std::tuple setters{&cublasLtMatrixLayoutSetAttribute, &cublasLtMatmulDescSetAttribute,
                               &cublasLtMatmulPreferenceSetAttribute};
  using Setter = cublasStatus_t (*)(typename Owner::pointer, decltype(name), const void*, size_t);
  check(std::get<Setter>(setters)(owner.get(), name, static_cast<void*>(&value), sizeof(T)),
        "setting an attribute of a matmul");
}

cudaDataType data_type(DType dtype) {
  if (dtype == f64) return CUDA_R_64F;
  return dtype == f32 ? CUDA_R_32F : dtype == f16 ? CUDA_R_16F : CUDA_R_16BF;
}

// A batch of our matrices, as cuBLAS sees their memory.
struct Matrices {
  int64_t inner, outer, pitch;
  int64_t batch_stride;
  bool is_transposed;  // Its columns are contiguous, not its rows.

  // Nothing if neither axis is contiguous, or the matrices are not evenly spaced.
  static std::optional<Matrices> of(const Spec& x, const Shape& output) {
    const Loops batch(output, all_axes(output.size() - 2), {broadcast_strides(x, output.size())});
    if (batch.size(1) != 1) return std::nullopt;
    for (const bool is_transposed : {false, true}) {
      const int inner = x.rank() - (is_transposed ? 2 : 1);
      const int outer = x.rank() - (is_transposed ? 1 : 2);
      const int64_t length = x.shape()[inner];
      const int64_t pitch = x.shape()[outer] == 1 ? length : x.strides()[outer];
      if ((length == 1 || x.strides()[inner] == 1) && pitch >= length)
        return Matrices{length, x.shape()[outer], pitch, batch.stride(0), is_transposed};
    }
    return std::nullopt;
  }

  Layout layout(DType dtype, int64_t batch) const {
    cublasLtMatrixLayout_t made = nullptr;
    check(cublasLtMatrixLayoutCreate(&made, data_type(dtype), inner, outer, pitch),
          "cublasLtMatrixLayoutCreate");
    Layout layout(made);
    set<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    if (batch > 1) set<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_stride);
    return layout;
  }
};

class CublasMatmul final : public ContractionKernel {
 public:
  explicit CublasMatmul(const KernelRequest& request)
      : ContractionKernel(request),
        handle_(gpu->shared<Cublas>().handle),
        dtype_(request.outputs[0].dtype()),
        compute_(dtype_ == f64                            ? CUBLAS_COMPUTE_64F
                 : dtype_ == f32 && request.settings.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                          : CUBLAS_COMPUTE_32F) {
    const Shape& shape = request.outputs[0].shape();
    const int64_t columns = shape.back();
    const int64_t rows = shape[shape.size() - 2];
    int64_t batch = request.outputs[0].numel() / rows / columns;
    Matrices a = matrices(request, 0);
    const Matrices b = matrices(request, 1);
    Matrices c{columns, rows, columns, rows * columns, false};
    // A batch that shares B, and whose rows run on, is one product.
    if (b.batch_stride == 0 && !a.is_transposed && a.batch_stride == a.outer * a.pitch)
      a.outer = c.outer = rows * std::exchange(batch, 1);
    operations_ = {b.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                   a.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N};
    layouts_ = {b.layout(dtype_, batch), a.layout(dtype_, batch), c.layout(dtype_, batch)};

    // The library adds the residual, and the bias if it can do so at any alignment.
    using enum detail::StepMatcher::Operand;
    detail::StepMatcher next(request);
    const CurrentGpu current(gpu->index());
    if (next.take(ops::add, per_channel, {&bias_}) && !search(size_of(dtype_), 0)) {
      next = detail::StepMatcher(request);
      bias_ = 0;
    }
    next.take(ops::add, like_output, {&residual_});
    finish_with(next);
    library_bytes_ =
        static_cast<int64_t>(choice(Accelerator::alignment, max_workspace_bytes).workspaceSize);
    library_offset_ = reserve(library_bytes_);
  }

  void run(const Buffers& buffers) const override {
    const void* a = operand(buffers, 0);
    const void* b = buffers.inputs[1];
    const void* bias = bias_ != 0 ? buffers.inputs[bias_] : nullptr;
    void* output = buffers.outputs[0];
    const void* addend = residual_ != 0 ? buffers.inputs[residual_] : output;
    const std::array<double, 2> wide{1, residual_ != 0 ? 1.0 : 0.0};
    const std::array<float, 2> narrow{1, residual_ != 0 ? 1.F : 0.F};
    const auto factor = [&](size_t i) {
      return dtype_ == f64 ? static_cast<const void*>(&wide[i]) : &narrow[i];
    };
    const CurrentGpu current(gpu->index());
    const auto chosen =
        choice(alignment_of({a, b, bias, addend, output}, Accelerator::alignment), library_bytes_);
    check(cublasLtMatmul(handle_, describe(bias).get(), factor(0), b, layouts_[0].get(), a,
                         layouts_[1].get(), factor(1), addend, layouts_[2].get(), output,
                         layouts_[2].get(), &chosen.algo,
                         library_bytes_ != 0 ? buffers.workspace + library_offset_ : nullptr,
                         library_bytes_, gpu->stream()),
          "cublasLtMatmul");
    finish(buffers);
  }

 private:
  // Where the library cannot read an operand as it lies, it gets a copy, with the whole batch.
  Matrices matrices(const KernelRequest& request, int input) {
    const Spec& given = request.inputs[input];
    const Shape& output = request.outputs[0].shape();
    Spec spec = given.dtype() == dtype_ ? given : given.dense(dtype_, given.shape());
    if (!Matrices::of(spec, output)) spec = Spec(dtype_, given.shape(), given.device());
    if (!Matrices::of(spec, output)) {
      Shape shape = output;
      for (const int back : {1, 2}) shape[shape.size() - back] = given.shape()[given.rank() - back];
      spec = Spec(dtype_, shape, given.device());
    }
    take_as(request, input, spec);
    return Matrices::of(spec, output).value_or(Matrices());
  }

  Description describe(const void* bias) const {
    cublasLtMatmulDesc_t made = nullptr;
    check(cublasLtMatmulDescCreate(&made, compute_, data_type(compute_dtype(dtype_))),
          "cublasLtMatmulDescCreate");
    Description description(made);
    set<int32_t>(description, CUBLASLT_MATMUL_DESC_TRANSA, operations_[0]);
    set<int32_t>(description, CUBLASLT_MATMUL_DESC_TRANSB, operations_[1]);
    if (bias_ == 0) return description;
    set<uint32_t>(description, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set<const void*>(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    return description;
  }

  // The best algorithm for operands that all have `alignment`.
  std::optional<cublasLtMatmulHeuristicResult_t> search(int64_t alignment,
                                                        int64_t workspace) const {
    cublasLtMatmulPreference_t made = nullptr;
    check(cublasLtMatmulPreferenceCreate(&made), "cublasLtMatmulPreferenceCreate");
    const Preference preference(made);
    set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace);
    // Otherwise partial sums may be added in 16 bits, or in any order.
    set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (const auto name :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
      set<uint32_t>(preference, name, alignment);
    // The heuristic reads only the alignment of the bias's address.
    const Description description =
        describe(reinterpret_cast<const void*>(alignment));  // NOLINT(performance-no-int-to-ptr)
    cublasLtMatmulHeuristicResult_t result{};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_, description.get(), layouts_[0].get(), layouts_[1].get(), layouts_[2].get(),
        layouts_[2].get(), preference.get(), 1, &result, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "cublasLtMatmulAlgoGetHeuristic");
    return status == CUBLAS_STATUS_SUCCESS && found > 0 ? std::optional(result) : std::nullopt;
  }

  cublasLtMatmulHeuristicResult_t choice(int64_t alignment, int64_t workspace) const {
    const std::scoped_lock lock(mutex_);
    if (const auto known = choices_.find(alignment); known != choices_.end()) return known->second;
    const auto found = search(alignment, workspace);
    if (!found)
      fail("matmul: cuBLASLt has no algorithm for these {} operands, aligned to {} bytes", dtype_,
           alignment);
    return choices_[alignment] = *found;
  }

  cublasLtHandle_t handle_;
  DType dtype_;
  cublasComputeType_t compute_;
  std::array<cublasOperation_t, 2> operations_{};
  std::array<Layout, 3> layouts_;
  int bias_ = 0, residual_ = 0;  // The inputs that the library adds, or 0.
  int64_t library_offset_ = 0, library_bytes_ = 0;
  mutable std::mutex mutex_;
  mutable std::map<int64_t, cublasLtMatmulHeuristicResult_t> choices_;  // By alignment.
};

// For integers, and for an inner size of 0.
class PlainMatmul final : public ContractionKernel {
 public:
  explicit PlainMatmul(const KernelRequest& request)
      : ContractionKernel(request),
        product_(*gpu, "product.cuh", "ProductParams",
                 fmt::format("product<{}>(p);", type_name(request.outputs[0].dtype()))) {
    finish_with(detail::StepMatcher(request));
    const Spec& output = request.outputs[0];
    Strides a = broadcast_strides(request.inputs[0], output.rank());
    Strides b = broadcast_strides(request.inputs[1], output.rank());
    params_.depth = request.inputs[0].shape().back();
    params_.a_step = std::exchange(a[output.rank() - 1], 0);
    params_.b_step = std::exchange(b[output.rank() - 2], 0);
    const Loops loops(output.shape(), all_axes(output.rank()), {a, b});
    params_.space = space_of(loops);
    params_.a = strides_of(loops, 0);
    params_.b = strides_of(loops, 1);
  }

  void run(const Buffers& buffers) const override {
    ProductParams params = params_;
    params.a.data = buffers.inputs[0];
    params.b.data = buffers.inputs[1];
    params.output = buffers.outputs[0];
    product_.launch(&params, params.space.count);
    finish(buffers);
  }

 private:
  Function product_;
  ProductParams params_{};
};

KernelPtr prepare_matmul(const KernelRequest& request) {
  if (!is_float(request.outputs[0].dtype()) || request.inputs[0].numel() == 0)
    return std::make_unique<PlainMatmul>(request);
  return std::make_unique<CublasMatmul>(request);
}

}  // namespace

void add_products(KernelTable& table) { add(table, prepare_matmul, {&ops::matmul}); }

}  // namespace tandem::cuda_backend
