#include "tandem/ops/attention.h"

#include "tandem/ops/cuda/kernels.h"
#include "tandem/ops/internal/attention.h"

namespace tandem::cuda_backend {
namespace {

using detail::AttentionCall;
using enum AttentionCall::Operand;

// One launch for the output, or one for each gradient.
class AttentionKernel final : public Kernel {
 public:
  explicit AttentionKernel(const KernelRequest& request)
      : call_(request),
        is_gradient_(&request.op == &ops::attention_gradient),
        function_(Gpu::of(request), "attention.cuh", "AttentionParams",
                  fmt::format("attend<{}, {}, {}, {}, {}, {}>(p);", is_gradient_, type_of(query),
                              type_of(key), type_of(value), type_of(mask), type_of(output))) {}

  void run(const Buffers& buffers) const override {
    const auto operand = [&](int index) {
      const AttentionCall::Layout& layout = call_.layouts[index];
      AttentionOperand result{strides_of(call_.batch, index), layout.head, layout.row,
                              layout.column};
      result.batch.data = call_.address(buffers, index);
      return result;
    };
    AttentionParams params{space_of(call_.batch),
                           operand(query),
                           operand(key),
                           operand(value),
                           operand(output),
                           operand(statistics),
                           operand(upstream),
                           operand(mask),
                           operand(positions),
                           call_.key_heads,
                           call_.group,
                           call_.queries,
                           call_.keys,
                           call_.width,
                           call_.value_width,
                           call_.scale,
                           call_.is_causal ? 1 : 0};
    const int64_t rows = call_.queries * call_.group;
    // The statistics are written even if the output has no columns.
    if (!is_gradient_) return launch(params, rows, std::max<int64_t>(call_.value_width, 1));
    for (const int input : {query, key, value}) {
      params.gradient_of = input;
      params.result = operand(query_gradient + input);
      launch(params, input == query ? rows : call_.keys,
             input == value ? call_.value_width : call_.width);
    }
  }

 private:
  const char* type_of(int operand) const { return type_name(call_.layouts[operand].dtype); }

  // For a result of this size in each head of keys.
  void launch(AttentionParams& params, int64_t rows, int64_t columns) const {
    const bool is_f64 = call_.layouts[query].dtype == f64;
    params.tiles = ceil_div(rows, attention_side);
    params.column_tiles = ceil_div(columns, is_f64 ? attention_columns<8> : attention_columns<4>);
    const int64_t blocks =
        params.batch.count * params.key_heads * params.tiles * params.column_tiles;
    if (blocks == 0) return;
    const auto in_tile = [](int64_t a, int64_t b) {
      return std::min<int64_t>(std::max(a, b), attention_side);
    };
    const int64_t elements =
        in_tile(call_.queries * call_.group, call_.keys) * in_tile(call_.width, call_.value_width);
    function_.launch(&params, dim3(blocks), std::max<int64_t>(elements / attention_strip, 1));
  }

  AttentionCall call_;
  bool is_gradient_;
  Function function_;
};

KernelPtr prepare_attention(const KernelRequest& request) {
  return std::make_unique<AttentionKernel>(request);
}

}  // namespace

void add_attention(KernelTable& table) {
  add(table, prepare_attention, {&ops::attention, &ops::attention_gradient});
}

}  // namespace tandem::cuda_backend
