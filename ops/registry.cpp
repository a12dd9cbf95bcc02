#include "tandem/ops/internal/registry.h"

#include "tandem/ops/activation.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/compare.h"
#include "tandem/ops/conv.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/fused.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/ops/join.h"
#include "tandem/ops/math.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/pool.h"
#include "tandem/ops/random.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/sequence.h"
#include "tandem/ops/softmax.h"
#include "tandem/ops/suppression.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem {

std::span<const Op* const> registered_ops() {
  static constexpr auto all = std::to_array<const Op*>({&ops::cast,
                                                        &ops::copy,
                                                        &ops::transfer,
                                                        &ops::stop_gradient,
                                                        &ops::slice_offset,
                                                        &ops::assign_slice,
                                                        &ops::relu,
                                                        &ops::relu_gradient,
                                                        &ops::leaky_relu,
                                                        &ops::leaky_relu_gradient,
                                                        &ops::sigmoid,
                                                        &ops::tanh,
                                                        &ops::add,
                                                        &ops::subtract,
                                                        &ops::multiply,
                                                        &ops::divide,
                                                        &ops::pow,
                                                        &ops::pow_slope,
                                                        &ops::truncate_divide,
                                                        &ops::fmod,
                                                        &ops::multiply_add,
                                                        &ops::maximum,
                                                        &ops::minimum,
                                                        &ops::negative,
                                                        &ops::abs,
                                                        &ops::sign,
                                                        &ops::square,
                                                        &ops::equal,
                                                        &ops::not_equal,
                                                        &ops::less,
                                                        &ops::less_equal,
                                                        &ops::where,
                                                        &ops::conv2d,
                                                        &ops::conv2d_input_gradient,
                                                        &ops::conv2d_weight_gradient,
                                                        &ops::fused,
                                                        &ops::check_indices,
                                                        &ops::gather,
                                                        &ops::scatter_add,
                                                        &ops::slice_at,
                                                        &ops::sum_slices,
                                                        &ops::concat,
                                                        &ops::sqrt,
                                                        &ops::rsqrt,
                                                        &ops::exp,
                                                        &ops::log,
                                                        &ops::log1p,
                                                        &ops::sin,
                                                        &ops::cos,
                                                        &ops::erf,
                                                        &ops::floor,
                                                        &ops::matmul,
                                                        &ops::batch_norm_training,
                                                        &ops::normalise,
                                                        &ops::channel_moments,
                                                        &ops::channel_sums,
                                                        &ops::max_pool2d,
                                                        &ops::avg_pool2d,
                                                        &ops::avg_pool2d_gradient,
                                                        &ops::max_pool2d_gradient,
                                                        &ops::max_pool2d_select,
                                                        &ops::random_uniform,
                                                        &ops::random_normal,
                                                        &ops::sum,
                                                        &ops::mean,
                                                        &ops::variance,
                                                        &ops::inverse_deviation,
                                                        &ops::sum_squares,
                                                        &ops::max,
                                                        &ops::min,
                                                        &ops::argmax,
                                                        &ops::argmin,
                                                        &ops::softmax,
                                                        &ops::log_softmax,
                                                        &ops::cumsum,
                                                        &ops::top_indices,
                                                        &ops::non_max_suppression,
                                                        &ops::reshape,
                                                        &ops::transpose,
                                                        &ops::broadcast_to,
                                                        &ops::slice});
  return all;
}

}  // namespace tandem
