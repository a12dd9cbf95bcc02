// cuBLASLt, as plain loops over column-major matrices.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>

#include "tandem/tests/cuda/stand_in/machine.h"

namespace stand_in {
namespace {

constexpr size_t wanted_workspace = 512;

// Any of the library's descriptors.
struct Attributes {
  std::map<int, size_t> sizes;  // Of those that may be set.
  std::map<int, int64_t> values;
  cudaDataType type = CUDA_R_32F;
  int64_t rows = 0, columns = 0, pitch = 0;
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;

  int64_t operator[](int name) const { return values.contains(name) ? values.at(name) : 0; }
  int64_t batch() const { return (*this)[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT]; }
  int64_t at(int64_t matrix, int64_t row, int64_t column, bool is_transposed = false) const {
    if (is_transposed) std::swap(row, column);
    return (matrix * (*this)[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET]) + (column * pitch) + row;
  }
};

Attributes& of(void* descriptor) { return *static_cast<Attributes*>(descriptor); }

cublasStatus_t call(const auto& body) { return answer(CUBLAS_STATUS_INVALID_VALUE, body); }

template <class Handle>
cublasStatus_t create(Handle* handle, Attributes attributes) {
  *handle = reinterpret_cast<Handle>(new Attributes(std::move(attributes)));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void* descriptor) {
  return call([&] { delete &of(descriptor); });
}

cublasStatus_t set(void* descriptor, int name, const void* value, size_t bytes) {
  return call([&] {
    require(of(descriptor).sizes[name] == bytes, "an attribute is unknown, or of another size");
    std::memcpy(&(of(descriptor).values[name] = 0), value, bytes);
  });
}

struct Product {
  Attributes description, a, b, c, d;
  bool a_transposed = description[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T;
  bool b_transposed = description[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_T;
  bool has_bias = description[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS;
  int64_t depth = a_transposed ? a.rows : a.columns;

  void check() const {
    require((a_transposed ? a.columns : a.rows) == d.rows &&
                (b_transposed ? b.rows : b.columns) == d.columns &&
                (b_transposed ? b.columns : b.rows) == depth && c.rows == d.rows &&
                c.columns == d.columns,
            "the sizes do not fit");
    for (const Attributes* other : {&a, &b, &c})
      require(other->type == d.type && other->batch() == d.batch(),
              "the types or the batches differ");
    require((description.compute == CUBLAS_COMPUTE_64F) == (d.type == CUDA_R_64F) &&
                description.type == (d.type == CUDA_R_64F ? CUDA_R_64F : CUDA_R_32F),
            "the compute or scale type does not fit");
    require(d.batch() == 1 || d.at(1, 0, 0) >= d.at(0, 0, d.columns), "the outputs overlap");
  }

  // The operands are A, B, C, D and the bias.
  void run(const std::array<Elements, 5>& operands, double alpha, double beta) const {
    const bool is_tf32 = description.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    const auto factor = [&](size_t i, int64_t index) {
      return is_tf32 ? rounded_to_tf32(operands[i].get(index)) : operands[i].get(index);
    };
    std::vector<double> left(d.rows * depth);
    std::vector<double> right(depth);
    for (int64_t matrix = 0; matrix < d.batch(); ++matrix) {
      for (int64_t i = 0; i < d.rows * depth; ++i)
        left[i] = factor(0, a.at(matrix, i / depth, i % depth, a_transposed));
      for (int64_t column = 0; column < d.columns; ++column) {
        for (int64_t k = 0; k < depth; ++k)
          right[k] = factor(1, b.at(matrix, k, column, b_transposed));
        for (int64_t row = 0; row < d.rows; ++row) {
          double sum = 0;
          for (int64_t k = 0; k < depth; ++k) sum += left[(row * depth) + k] * right[k];
          sum = (alpha * sum) + (beta != 0 ? beta * operands[2].get(c.at(matrix, row, column)) : 0);
          operands[3].set(d.at(matrix, row, column), has_bias ? sum + operands[4].get(row) : sum);
        }
      }
    }
  }
};

}  // namespace
}  // namespace stand_in

using namespace stand_in;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name):
// NVIDIA's names
const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return last_refusal().c_str(); }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle, {}); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t pitch) {
  return call([&] {
    require(rows > 0 && columns > 0 && pitch >= static_cast<int64_t>(rows),
            "a matrix is empty, or its columns overlap");
    create(layout, {{{CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 4},
                     {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 8}},
                    {{CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1}},
                    type,
                    static_cast<int64_t>(rows),
                    static_cast<int64_t>(columns),
                    pitch});
  });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description,
                                        cublasComputeType_t compute, cudaDataType scale) {
  return create(description, {.sizes = {{CUBLASLT_MATMUL_DESC_TRANSA, 4},
                                        {CUBLASLT_MATMUL_DESC_TRANSB, 4},
                                        {CUBLASLT_MATMUL_DESC_EPILOGUE, 4},
                                        {CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8}},
                              .type = scale,
                              .compute = compute});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  Attributes attributes{{{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 8},
                         {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 4}},
                        {}};
  for (int i = 0; i < 4; ++i) {
    attributes.sizes[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i] = 4;
    attributes.values[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i] = 256;
  }
  return create(preference, attributes);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy(layout);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  return destroy(description);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t bytes) {
  return set(layout, name, value, bytes);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  return set(description, name, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  return set(preference, name, value, bytes);
}

// An algorithm is the five alignments that it relies on, then its workspace. f64 gets no epilogue.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  return call([&] {
    const Product product{of(description), of(a), of(b), of(c), of(d)};
    product.check();
    if (product.has_bias && product.d.type == CUDA_R_64F) return CUBLAS_STATUS_NOT_SUPPORTED;
    for (int i = 0; i < 4; ++i)
      results->algo.data[i] = of(preference)[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i];
    const int64_t bias = product.description[CUBLASLT_MATMUL_DESC_BIAS_POINTER] | 256;
    results->algo.data[4] = bias & -bias;
    results->algo.data[5] = results->workspaceSize = std::min<size_t>(
        wanted_workspace, of(preference)[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES]);
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  return call([&] {
    const Product product{of(description), of(a_layout), of(b_layout), of(c_layout), of(d_layout)};
    product.check();
    const cudaDataType type = product.d.type;
    const std::array<const void*, 5> addresses{
        a, b, c, d,
        std::bit_cast<const void*>(product.description[CUBLASLT_MATMUL_DESC_BIAS_POINTER])};
    const std::array layouts{&product.a, &product.b, &product.c, &product.d};
    std::array<Elements, 5> operands{};
    for (size_t i = 0; i < (product.has_bias ? 5 : 4); ++i) {
      require(reinterpret_cast<uintptr_t>(addresses[i]) % algorithm->data[i] == 0,
              "an operand is less aligned than the heuristic was told");
      const int64_t count =
          i == 4 ? product.d.rows
                 : layouts[i]->at(product.d.batch() - 1, layouts[i]->rows, layouts[i]->columns - 1);
      operands[i] = {type, memory_at(addresses[i], count * Elements::size_of(type))};
    }
    require(d != a && d != b, "the output is a factor");
    require(
        workspace_bytes >= algorithm->data[5] && reinterpret_cast<uintptr_t>(workspace) % 256 == 0,
        "the workspace is too small, or not aligned");
    std::byte* scratch = workspace_bytes != 0 ? memory_at(workspace, workspace_bytes) : nullptr;
    const auto scale = [&](const void* host) {
      require(!is_device_address(host), "alpha and beta are host pointers by default");
      return Elements{product.description.type, static_cast<std::byte*>(const_cast<void*>(host))}
          .get(0);
    };
    enqueue(stream, [=, alpha = scale(alpha), beta = scale(beta)] {
      std::fill_n(scratch, workspace_bytes, std::byte{0xff});
      product.run(operands, alpha, beta);
    });
  });
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
