// The instructions of random programs. Several are the patterns that passes look for.
#include "tandem/tests/graph/random/program.h"

namespace {

// Half of the weights are Variables, which a graph may fold or pack ahead.
Tensor weight(Machine& m, const Tensor& b, const Shape& shape) {
  return m.fitted(m.flip() ? m.variable().value() : b, shape);
}

Tensor image(Machine& m, const Tensor& a) {
  if (a.rank() == 4 && a.size(2) >= 2 && a.size(3) >= 2) return a;
  if (m.draw(16) == 0) return m.fitted(a, {2, 16, 9, 12});  // Large enough for Winograd's method.
  return m.fitted(a, {1 + m.draw(2), m.side(), 1 + m.side(), 1 + m.side()});
}

Tensor convolved(Machine& m, const Tensor& x, const Tensor& b, int64_t size) {
  const int64_t groups = m.draw(6) == 0 ? x.size(1) : 1;
  const int64_t outputs = groups > 1 || x.size(1) == 16 ? x.size(1) : m.side();
  const Tensor filters = weight(m, b, {outputs, x.size(1) / groups, size, size});
  const Tensor bias = m.flip() ? weight(m, b, {outputs}) : Tensor();
  return td::conv2d(x, filters, bias,
                    {.stride = m.draw(4) == 0 ? 2 : 1, .padding = size / 2, .groups = groups});
}

Tensor convolution(Machine& m, const Tensor& a, const Tensor& b) {
  const Tensor x = td::tanh(image(m, a));
  return convolved(m, x, b, m.flip() ? 1 : 3);
}

Tensor normalised(Machine& m, const Tensor& x, const Tensor& b) {
  std::array<Tensor, 4> values;
  for (Tensor& value : values) value = weight(m, b, {x.size(1)});
  return td::batch_norm(x, values[0], td::square(values[1]) + 1, values[2], values[3]);
}

// A deeper product is summed in blocks, and its epilogue's bias joins the first. That rounding may
// differ from eager's, so only the smooth programs, which are not compared exactly, have one.
Tensor product(Machine& m, const Tensor& a, const Tensor& b) {
  const int64_t depth = m.program->is_smooth ? a.size(-1) : std::min<int64_t>(a.size(-1), 256);
  const Tensor right = weight(m, b, {depth, m.side()});
  return td::matmul(td::tanh(depth == a.size(-1) ? a : td::slice(a, -1, 0, depth)), right);
}

Tensor with_epilogue(Machine& m, Tensor y, const Tensor& b) {
  if (m.flip()) y += m.fitted(b, y.shape());
  if (m.flip()) y = m.flip() ? td::relu(y) : td::leaky_relu(y, 0.1);
  if (m.flip()) y = td::minimum(y, 0.5);
  if (m.draw(4) == 0) y = td::where(y > m.fitted(b, y.shape()), td::silu(y), td::atan2(y, 2));
  return m.flip() ? y + m.fitted(b, y.shape()) : y;
}

Tensor sliced(Machine& m, const Tensor& a, const Tensor& /*b*/) {
  const int axis = m.axis(a);
  const int64_t begin = m.draw(a.size(axis));
  const int64_t end = begin + 1 + m.draw(a.size(axis) - begin);
  return td::slice(a, axis, begin, end, 1 + m.draw(2));
}

Tensor joined(Machine& m, const Tensor& a, const Tensor& b) {
  const int axis = a.rank() == 4 && m.flip() ? 1 : m.axis(a);
  Shape shape = a.shape();
  shape[axis] = m.side();
  const Tensor other = m.fitted(b, shape);
  return m.draw(4) == 0 ? td::concat({other, a, other}, axis) : td::concat({a, other}, axis);
}

Tensor dense_block(Machine& m, const Tensor& a, const Tensor& b) {
  Tensor x = image(m, a);
  for (int layer = 0; layer < 3; ++layer) {
    const Tensor activated = td::relu(normalised(m, x, b));
    x = td::concat({x, td::conv2d(activated, weight(m, b, {2, x.size(1), 1, 1}))}, 1);
  }
  return td::tanh(x);
}

Tensor indices(Machine& m, int64_t count, int64_t size) {
  std::vector<int64_t> list(count);
  for (int64_t& index : list) index = m.draw(size);
  return td::tensor(list);
}

template <Tensor (*Reduce)(const Tensor&, const td::Axes&, bool)>
Tensor reduced(Machine& m, const Tensor& a, const Tensor& /*b*/) {
  const td::Axes axes = m.draw(6) == 0 ? td::Axes() : td::Axes(m.axis(a));
  return Reduce(a, axes, m.flip());
}

Tensor assigned_in_part(Machine& m, const Tensor& a, const Tensor& /*b*/) {
  const Variable& variable = m.variable();
  Shape shape = variable.shape();
  const auto axis = static_cast<int>(m.draw(shape.size()));
  const int64_t begin = m.draw(shape[axis]);
  shape[axis] = 1 + m.draw(shape[axis] - begin);
  variable.assign_slice(axis, begin, m.fitted(a, shape));
  return variable;
}

Tensor tiny_products(Machine& m, const Tensor& a, const Tensor& b) {
  Shape left{1 + m.draw(7), 1 + m.draw(7)};
  Shape right{left[1], 1 + m.draw(7)};
  if (m.flip()) left.insert(0, m.side());
  if (left.size() == 3 && m.flip()) right.insert(0, left[0]);
  const Tensor x = td::tanh(m.fitted(a, left));
  return td::matmul(x, m.fitted(b, right));
}

Tensor loss_of(const Tensor& a) { return td::mean(td::sin(a)); }

using M = Machine&;
using T = const Tensor&;

// clang-format off
constexpr auto general = std::to_array<Kind>({
    {"add", true, [](M m, T a, T b) { return a + m.broadcasting(b, a.shape()); }},
    {"subtract", true, [](M m, T a, T b) { return m.broadcasting(b, a.shape()) - a; }},
    {"multiply", true, [](M m, T a, T b) { return a * td::tanh(m.broadcasting(b, a.shape())); }},
    {"divide", true, [](M m, T a, T b) { return a / (td::square(m.broadcasting(b, a.shape())) + 1); }},
    {"multiply_add", true, [](M m, T a, T b) { return td::multiply_add(a, 0.5, m.broadcasting(b, a.shape())); }},
    {"sigmoid", true, [](M, T a, T) { return td::sigmoid(a); }},
    {"gelu", true, [](M, T a, T) { return td::gelu(a); }},
    {"negate", true, [](M, T a, T) { return -a; }},
    {"relu", false, [](M, T a, T) { return td::relu(a); }},
    {"log", false, [](M m, T a, T) { return td::log(m.draw(8) == 0 ? a : td::abs(a) + 0.1); }},
    {"maximum", false, [](M m, T a, T b) { return td::maximum(a, m.broadcasting(b, a.shape())); }},
    {"where", false, [](M m, T a, T b) { return td::where(a > 0.1, a, m.broadcasting(b, a.shape())); }},
    {"cast", false, [](M m, T a, T) { return td::cast(td::cast(a, td::all_dtypes[m.draw(td::all_dtypes.size())]) * 2, a.dtype()); }},
    {"dropout", true, [](M, T a, T) { return td::dropout(a, 0.3); }},

    {"swapaxes", true, [](M m, T a, T) { return td::swapaxes(a, m.axis(a), -1); }},
    {"slice", true, sliced},
    {"reshape", true, [](M m, T a, T) { return td::flatten(a, m.axis(a)); }},
    {"broadcast", true, [](M m, T a, T) { Shape shape = a.shape(); shape.insert(0, m.side()); return td::broadcast_to(a, shape); }},
    {"contiguous", true, [](M, T a, T) { return td::contiguous(a); }},
    {"concat", true, joined},
    {"pad", true, [](M, T a, T) { std::vector<std::pair<int64_t, int64_t>> widths(a.rank()); widths.back() = {1, 2}; return td::pad(a, widths, 1); }},
    {"take", true, [](M m, T a, T) { const int axis = m.axis(a); return td::take(a, indices(m, 3, a.size(axis)), axis); }},
    {"gather", false, [](M m, T a, T b) { const int axis = m.axis(a); return td::gather(a, td::argmax(m.fitted(b, a.shape()), axis, true), axis); }},
    {"slice_at", true, [](M m, T a, T) { return td::slice_at(a, 0, indices(m, 1, a.size(0)), 1); }},

    {"sum", true, [](M m, T a, T b) { return td::tanh(reduced<td::sum>(m, a, b)); }},
    {"mean", true, reduced<td::mean>},
    {"max", false, reduced<td::max>},
    {"softmax", true, [](M m, T a, T) { return td::softmax(a, m.axis(a)); }},
    {"cumsum", true, [](M m, T a, T) { return td::cumsum(td::tanh(a), m.axis(a)); }},

    {"matmul", true, product},
    {"linear", true, [](M m, T a, T b) { const Tensor y = product(m, a, b); return y + weight(m, b, {y.size(-1)}); }},
    {"matmul, epilogue", false, [](M m, T a, T b) { return with_epilogue(m, product(m, a, b), b); }},

    {"read", true, [](M m, T, T) { return m.variable().value(); }},
    {"assign", true, [](M m, T a, T) { const Variable& v = m.variable(); v.assign(m.fitted(a, v.shape())); return a; }},
    {"update", true, [](M m, T a, T) { const Variable& v = m.variable(); v.assign(v * 0.5 + m.broadcasting(a, v.shape())); return v.value(); }},
    {"swap", true, [](M m, T, T) { const Variable &v = m.variable(), &w = m.variable(); const Tensor old = v; v.assign(m.fitted(w, v.shape())); w.assign(m.fitted(old, w.shape())); return old; }},
    {"assign_slice", true, assigned_in_part},
    {"itself", true, [](M, T a, T) { return a; }},
    {"other argument", true, [](M m, T, T) { return m.other; }},
    {"capture", true, [](M m, T, T) { return m.captured; }},
    {"constant", true, [](M, T a, T) { return td::ones_like(a); }},
    {"unrecorded", true, [](M, T a, T) { const td::NoGrad no_grad; return td::tanh(a); }},
    {"stop_gradient", true, [](M, T a, T) { return td::stop_gradient(a); }},
    {"gradient", true, [](M m, T a, T) { return m.tape->gradient(loss_of(a), m.input); }},
    {"watched gradient", true, [](M m, T a, T b) { m.tape->watch(a); return m.tape->gradient(loss_of(a * m.broadcasting(b, a.shape())), a); }},
    {"gradient through a Variable", true, [](M m, T a, T) { const Variable& v = m.variable(); v.assign(m.fitted(a, v.shape())); return m.tape->gradient(loss_of(v), m.input); }},
    {"descend", true, [](M m, T a, T) { const Variable& v = m.variable(); if (!v.trainable()) return a; const Tensor g = m.tape->gradient(loss_of(a), v); v.assign(v - 0.1 * g); return g; }},
});

constexpr auto on_images = std::to_array<Kind>({
    {"conv", true, convolution},
    {"conv, epilogue", false, [](M m, T a, T b) { return with_epilogue(m, convolution(m, a, b), b); }},
    {"conv, norm", true, [](M m, T a, T b) { return normalised(m, convolution(m, a, b), b); }},
    {"norm, relu, conv", false, [](M m, T a, T b) { return convolved(m, td::relu(normalised(m, image(m, a), b)), b, 1); }},
    {"training norm", false, [](M m, T a, T b) { const Tensor x = image(m, a), w = weight(m, b, {x.size(1)}); return td::batch_norm_training(x, w, -w).output; }},
    {"dense block", false, dense_block},
    {"conv, avg_pool", true, [](M m, T a, T b) { return td::avg_pool2d(convolved(m, td::tanh(image(m, a)), b, 1), 2, {.padding = 1}); }},
    {"pointwise, avg_pool", true, [](M m, T a, T b) { const Tensor x = td::tanh(image(m, a)); return td::avg_pool2d(td::conv2d(x, weight(m, b, {3, x.size(1), 1, 1})), 2); }},
    {"relu, max_pool", false, [](M m, T a, T) { const Tensor y = td::max_pool2d(td::relu(image(m, a)), 2); return m.flip() ? td::max_pool2d(y, 2, {.padding = 1}) : y; }},
});

constexpr auto on_short_axes = std::to_array<Kind>({
    {"component", true, [](M m, T a, T) { const int64_t i = m.draw(a.size(-1)); return td::squeeze(td::slice(a, -1, i, i + 1), -1); }},
    {"stack", true, [](M m, T a, T b) { const Tensor c = m.fitted(b, a.shape()); return td::stack({a, td::sin(c), a * td::tanh(c)}, m.flip() ? -1 : 0); }},
    {"roll", true, [](M m, T a, T) { const int axis = m.axis(a); return td::concat({td::slice(a, axis, 1, a.size(axis)), td::slice(a, axis, 0, 1)}, axis); }},
    {"transpose", true, [](M, T a, T) { return td::transpose(a); }},
    {"pairs", true, [](M m, T a, T) { const Tensor x = m.fitted(a, {m.side(), 3}); return td::expand_dims(x, 1) - td::expand_dims(x, 0); }},
    {"length", true, [](M, T a, T) { return td::sqrt(td::sum(td::square(a), -1, true) + 0.1); }},
    {"centre", true, [](M m, T a, T) { return a - td::mean(a, m.axis(a), true); }},
    {"layer_norm", false, [](M m, T a, T b) { const Tensor w = weight(m, b, {a.size(-1)}); return td::layer_norm(a, w, -w); }},
    {"min", false, reduced<td::min>},
    {"exp", true, [](M, T a, T) { return td::exp(-td::square(a)); }},
    {"cos", true, [](M, T a, T) { return td::cos(a); }},
    {"tiny matmuls", true, tiny_products},
});
// clang-format on

}  // namespace

std::span<const Kind> general_kinds() { return general; }
std::span<const Kind> image_kinds() { return on_images; }
std::span<const Kind> short_axis_kinds() { return on_short_axes; }
