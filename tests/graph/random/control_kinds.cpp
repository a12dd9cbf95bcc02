// The instructions that are loops and branches.
#include "tandem/tests/graph/random/program.h"

namespace {

constexpr int deepest = 2;

// A few instructions, the same at every step, under a tape of their own.
class Body {
 public:
  explicit Body(Machine& outer) : start_(outer) {
    start_.random.seed(outer.random() + 1);
    ++start_.depth;
  }

  /// Gives a tensor like each of `like`, which are bounded, and then one of any shape.
  Tensors operator()(const Tensors& operands, const Tensors& like) const {
    Machine m = start_;
    td::Tape tape{td::persistent};
    m.begin(tape, operands[0]);
    Tensors values = operands;
    const auto recent = [&] {
      const auto count = std::ssize(values);
      return values[count - 1 - m.draw(m.flip() ? count : std::min<int64_t>(count, 2))];
    };
    for (int64_t left = 1 + m.draw(5); left > 0;) {
      const Kind& kind = m.program->kinds[m.draw(std::ssize(m.program->kinds))];
      if (m.program->is_smooth && !kind.is_smooth) continue;
      const Tensor a = recent();
      const Tensor b = recent();
      values.push_back(m.as_operand(kind.run(m, a, b)));
      --left;
    }
    Tensors results;
    for (const Tensor& carry : like) {
      const Tensor next = m.fitted(recent(), carry.shape());
      results.push_back(m.draw(8) == 0 ? carry : m.draw(4) == 0 ? next : td::tanh(next));
    }
    results.push_back(recent());
    return results;
  }

 private:
  Machine start_;
};

// A gradient through a loop or a branch may round otherwise in a trace, or be NaN where eager's is
// absent, so only a smooth program has one.
Tensor mixed(Machine& m, const Tensors& results) {
  Tensor total = results[m.draw(std::ssize(results))];
  for (const Tensor& result : results) {
    if (m.flip()) total += m.broadcasting(result, total.shape());
  }
  return m.program->is_smooth ? total : td::stop_gradient(total);
}

Tensor scanned(Machine& m, const Tensor& a, const Tensor& b) {
  if (m.depth == deepest) return a;
  const int64_t length = 1 + m.draw(4);
  const Tensors start = m.flip() ? Tensors{a} : Tensors{a, b};
  const Body body(m);
  const auto step = [&](const Tensors& carry, const Tensor& x) {
    Tensors operands = carry;
    operands.push_back(x);
    Tensors next = body(operands, carry);
    const Tensor y = next.back();
    next.pop_back();
    return std::pair{next, y};
  };
  auto [results, ys] =
      m.flip() ? td::scan(step, start, m.fitted(b, {length, m.side(), m.side()}))
               : td::scan([&](const Tensors& carry) { return step(carry, b); }, start, length);
  results.push_back(ys);
  return mixed(m, results);
}

// Whether it holds varies with the call, but not with a rounding error.
Tensor coin(Machine& m) {
  const Tensor& x = m.other;
  return td::slice(td::flatten(x), 0, 0, 1) > static_cast<double>(m.draw(3) - 1) / 2;
}

Tensor repeated(Machine& m, const Tensor& a, const Tensor& b) {
  if (m.depth == deepest) return a;
  const Tensor steps = td::cast(coin(m), td::i64) + m.draw(3);
  const Body body(m);
  const auto step = [&](const Tensors& state) {
    return Tensors{body({state[0], b}, {state[0]})[0], state[1] - 1};
  };
  return td::stop_gradient(
      td::while_loop([](const Tensors& state) { return state[1] > 0; }, step, {a, steps})[0]);
}

Tensor branched(Machine& m, const Tensor& a, const Tensor& b) {
  if (m.depth == deepest) return a;
  const auto branch = [&] {
    return [&, body = Body(m)] {
      Tensors results = body({a, b}, {a, b});
      results.pop_back();
      // Branches whose layouts differ may make a later sum round otherwise.
      for (Tensor& result : results)
        result = m.program->is_smooth ? result : td::contiguous(result);
      return results;
    };
  };
  const auto if_true = branch();
  const auto if_false = branch();
  return mixed(m, td::cond(coin(m), if_true, if_false));
}

// The first gradient of a scan that slices nothing it captures, which rounds alike in every mode.
Tensor recurrent_gradient(Machine& m, const Tensor& a, const Tensor& b) {
  const int64_t width = m.side();
  const Shape shape{m.side(), width};
  Tensors sources{m.fitted(a, shape), m.fitted(b, {1 + m.draw(4), shape[0], width}),
                  m.fitted(b, {width, width}), m.broadcasting(a, shape)};
  td::Tape tape;
  for (Tensor& source : sources)
    tape.watch(source = td::stop_gradient(td::where(td::isfinite(source), td::tanh(source), 0)));
  const bool is_transposed = m.flip();
  const auto step = [&](const Tensor& h, const Tensor& x) {
    const Tensor weight = is_transposed ? td::transpose(sources[2]) : sources[2];
    const Tensor next = td::sin(td::matmul(h, weight) * sources[3] + x) * sources[3];
    return std::pair{next, td::sum(next * h, -1)};
  };
  const auto [last, ys] = td::scan(step, sources[0], sources[1]);
  const Tensor loss = td::sum(td::square(ys)) + td::sum(m.flip() ? last * sources[3] : ys);
  return td::stop_gradient(tape.gradient(loss, sources)[m.draw(4)]);
}

template <Tensor (*Run)(Machine&, const Tensor&, const Tensor&)>
Tensor differentiated(Machine& m, const Tensor& a, const Tensor& b) {
  m.tape->watch(a);
  return m.tape->gradient(td::mean(td::sin(Run(m, a, b))), a);
}

constexpr auto kinds = std::to_array<Kind>({
    {"scan", true, scanned},
    {"scan", true, scanned},
    {"while_loop", true, repeated},
    {"cond", true, branched},
    {"gradient of a scan", true, differentiated<scanned>},
    {"gradient of a cond", true, differentiated<branched>},
    {"recurrent gradient", true, recurrent_gradient},
});

}  // namespace

std::span<const Kind> control_kinds() { return kinds; }
