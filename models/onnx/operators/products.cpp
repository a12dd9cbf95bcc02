// Operators that come down to matmuls.
#include <cmath>

#include "tandem/models/onnx/internal/operator.h"
#include "tandem/ops/arithmetic.h"
#include "tandem/ops/attention.h"
#include "tandem/ops/join.h"
#include "tandem/ops/matmul.h"
#include "tandem/ops/reduce.h"
#include "tandem/ops/view.h"
#include "tandem/runtime/core_ops.h"

namespace tandem::onnx_format {
namespace {

bool is_whole(double factor) { return factor == std::floor(factor) && std::abs(factor) < 0x1p63; }

Tensor scaled(const Tensor& x, double factor) {
  if (factor == 1) return x;
  return is_float(x.dtype()) ? x * factor : x * static_cast<int64_t>(factor);
}

// What takes more than one op is computed in a wide dtype, and rounded once.
Tensor gemm(const Call& c) {
  const Tensor a = c.flag("transA") && c[0].rank() > 1 ? swapaxes(c[0], -1, -2) : c[0];
  const Tensor weight = c.flag("transB") ? c[1] : transpose(c[1]);
  const auto alpha = c.get<double>("alpha", 1);
  const double beta = c.has(2) ? c.get<double>("beta", 1) : 0;
  if (alpha == 1 && beta == 0) return linear(a, weight);
  if (alpha == 1 && beta == 1 && c[2].shape() == Shape{weight.size(0)})
    return linear(a, weight, c[2]);
  const auto wide = [](const Tensor& x) {
    return cast(x, is_float(x.dtype()) ? compute_dtype(x.dtype()) : i64);
  };
  const auto term = [&](const Tensor& x, double factor) {
    const bool is_exact = is_float(x.dtype()) || (is_whole(alpha) && is_whole(beta));
    return scaled(is_exact ? wide(x) : cast(x, f64), factor);
  };
  if (alpha == 1 && a.dtype() == f32 && c[2].shape() == Shape{weight.size(0)})
    return linear(a, weight, term(c[2], beta));
  const Tensor y = term(linear(wide(a), wide(weight)), alpha);
  return cast(beta == 0 ? y : y + term(c[2], beta), a.dtype());
}

// A tensor whose axes have letters.
struct Term {
  Tensor value;
  std::string letters;

  bool has(char letter) const { return letters.find(letter) != std::string::npos; }

  std::string those(const std::function<bool(char)>& is_wanted) const {
    std::string kept;
    std::ranges::copy_if(letters, std::back_inserter(kept), is_wanted);
    return kept;
  }

  // Sums over the letters that `wanted` lacks.
  Term in_order(const std::string& wanted) const {
    Dims order;
    for (const char letter :
         wanted + those([&](char own) { return wanted.find(own) == std::string::npos; })) {
      if (!has(letter)) fail("its equation gives the letter {}, which no input has", letter);
      order.push_back(static_cast<int64_t>(letters.find(letter)));
    }
    Tensor result = transpose(value, order);
    while (std::cmp_greater(result.rank(), wanted.size())) result = sum(result, -1);
    return {cast(result, value.dtype()), wanted};
  }
};

// `needed` has the letters that the output or a later input has.
Term contract(const Term& a, const Term& b, const Term& needed) {
  const std::string batch = a.those([&](char x) { return b.has(x) && needed.has(x); });
  const std::string inner = a.those([&](char x) { return b.has(x) && !needed.has(x); });
  const std::string rows = a.those([&](char x) { return !b.has(x) && needed.has(x); });
  const std::string columns = b.those([&](char x) { return !a.has(x) && needed.has(x); });
  const auto matrices = [&](const Term& term, const std::string& first, const std::string& second) {
    const Tensor x = term.in_order(batch + first + second).value;
    const auto middle = static_cast<int>(batch.size() + first.size());
    return reshape(
        x, merged(merged(x.shape(), middle, x.rank()), static_cast<int>(batch.size()), middle));
  };
  const Tensor product = matmul(matrices(a, rows, inner), matrices(b, inner, columns));
  Shape shape(std::span(product.shape().begin(), batch.size()));
  for (const char letter : rows + columns) {
    const Term& owner = a.has(letter) ? a : b;
    shape.push_back(owner.value.shape()[static_cast<int64_t>(owner.letters.find(letter))]);
  }
  return {reshape(product, shape), batch + rows + columns};
}

// An ellipsis becomes digits, which count down so that they broadcast from the right.
std::string without_ellipsis(std::string letters, size_t axes) {
  const size_t at = letters.find("...");
  const std::string_view digits = "76543210";
  if (at != std::string::npos) letters.replace(at, 3, digits.substr(8 - std::min<size_t>(axes, 8)));
  return letters;
}

Tensor einsum(const Call& c) {
  auto equation = c.get<std::string>("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  if (arrow == std::string::npos) fail("the equation {} needs an explicit output", equation);
  std::vector<Term> terms;
  size_t unnamed = 0;
  for (size_t begin = 0, end = 0; begin <= arrow; begin = end + 1) {
    end = std::min(equation.find(',', begin), arrow);
    const Tensor& x = c[terms.size()];
    const std::string letters =
        without_ellipsis(equation.substr(begin, end - begin), x.rank() + 3 - (end - begin));
    if (std::ssize(letters) != x.rank() ||
        std::ssize(std::set(letters.begin(), letters.end())) != x.rank())
      fail("the equation {} needs one letter, not repeated, for each axis of {}", equation,
           x.spec());
    terms.push_back({x, letters});
    unnamed =
        std::max(unnamed, terms.back().those([](char letter) { return letter <= '9'; }).size());
  }
  const std::string output = without_ellipsis(equation.substr(arrow + 2), unnamed);
  // Only a single product may round to 16 bits.
  const auto sums_alone = [&](const Term& own, const Term& other) {
    return !own.those([&](char x) { return !other.has(x) && output.find(x) == std::string::npos; })
                .empty();
  };
  const bool is_one_product =
      terms.size() == 2 && !sums_alone(terms[0], terms[1]) && !sums_alone(terms[1], terms[0]);
  const DType dtype = terms[0].value.dtype();
  for (Term& term : terms) {
    const DType own = std::max(term.value.dtype(), i32);
    term.value = cast(term.value, is_one_product ? own : compute_dtype(own));
  }
  Term result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    Term needed{{}, output};
    for (size_t later = i + 1; later < terms.size(); ++later)
      needed.letters += terms[later].letters;
    result = contract(result, terms[i], needed);
  }
  const Tensor y = result.in_order(output).value;
  return dtype == terms[0].value.dtype() ? y : cast(y, dtype);
}

// Numbers are added to the scores. The keys past the mask's end are hidden, but opset 23 broadcasts
// a mask of one key.
Tensor attention_mask(const Call& c, int64_t keys) {
  if (!c.has(3)) return {};
  const Tensor mask = is_integer(c[3].dtype()) ? cast(c[3], compute_dtype(c[0].dtype())) : c[3];
  if (mask.rank() == 0 || mask.size(-1) >= keys || (c.opset < 24 && mask.size(-1) == 1))
    return mask;
  std::vector<std::pair<int64_t, int64_t>> widths(mask.rank());
  widths.back().second = keys - mask.size(-1);
  return pad(mask, widths, mask.dtype() == boolean ? Scalar(false) : Scalar(-HUGE_VAL));
}

Tensor attention(const Call& c) {
  const auto by_head = [&](const Tensor& x, const char* heads) {
    if (x.rank() != 3) return x;
    const auto count = c.get<int64_t>(heads);
    return swapaxes(reshape(x, {x.size(0), x.size(1), count, part_size(x.size(2), count)}), 1, 2);
  };
  const Tensor query = by_head(c[0], "q_num_heads");
  const Tensor key = by_head(c[1], "kv_num_heads");
  AttentionOptions options{attention_mask(c, key.size(2)), c.flag("is_causal")};
  if (const auto* scale = c.find<double>("scale")) options.scale = *scale;
  const Tensor value = by_head(c[2], "kv_num_heads");
  Tensor y = tandem::attention(query, key, value, options);
  if (value.dtype() == f64) y = cast(y, query.dtype());
  return c[0].rank() == 3 ? flatten(swapaxes(y, 1, 2), 2) : y;
}

}  // namespace

std::vector<Operator> product_operators() {
  return {
      {"MatMul", 1, "", [](const Call& c) { return matmul(c[0], c[1]); }},
      {"Gemm", 1, "alpha beta transA transB broadcast", gemm},
      {"Einsum", 12, "equation", einsum},
      {"Attention", 23,
       "is_causal q_num_heads kv_num_heads scale softcap=0 qk_matmul_output_mode "
       "softmax_precision=1|10|16 left_window_size=-1 right_window_size=-1",
       attention, Operator::any, 1, 4},
  };
}

}  // namespace tandem::onnx_format
