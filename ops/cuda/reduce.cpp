// The ops that device/reduce.cuh has a rule for, and those of device/sequence.cuh.
#include "tandem/ops/reduce.h"

#include <bit>

#include "tandem/ops/cuda/recording.h"
#include "tandem/ops/cuda/reduction.h"
#include "tandem/ops/index.h"
#include "tandem/ops/internal/primitives.h"
#include "tandem/ops/internal/statistics.h"
#include "tandem/ops/math.h"
#include "tandem/ops/norm.h"
#include "tandem/ops/sequence.h"
#include "tandem/ops/softmax.h"

namespace tandem::cuda_backend {
namespace {

int64_t last_axis(const Spec& x) { return int64_t{1} << (x.rank() - 1); }

std::string with_total(const Spec& x) {
  return fmt::format("{}, {}", type_name(x.dtype()), is_float(x.dtype()) ? "double" : "Int");
}

std::string first_rule(const Spec& x) { return fmt::format("First<{}>", type_name(x.dtype())); }

bool gives_position(const Op* op) { return op == &ops::argmax || op == &ops::argmin; }

// Those that a FusedReduction can hold.
const std::array fusible_ops{
    &ops::sum, &ops::mean,   &ops::variance, &ops::inverse_deviation, &ops::sum_squares, &ops::max,
    &ops::min, &ops::argmax, &ops::argmin,   &ops::channel_moments,   &ops::channel_sums};

Rule rule_of(const Op* op, const Attrs& attrs, const Spec& x, DType result) {
  constexpr int64_t but_channels = ~int64_t{2};
  const char* type = type_name(x.dtype());
  if (op == &ops::channel_sums) return {fmt::format("ChannelSums<{}>", type), but_channels};
  if (op == &ops::channel_moments) {
    return {fmt::format("ChannelMoments<{}>", type),
            but_channels,
            {std::bit_cast<Int>(attrs.as<NormAttrs>().eps)},
            true};
  }
  if (op == &ops::mean && x.dtype() == i64) return {"LongMean", attrs[0]};
  if (op == &ops::sum || op == &ops::mean)
    return {fmt::format("Sum<{}, {}, {}>", with_total(x), type_name(result), op == &ops::mean),
            attrs[0]};
  if (op == &ops::max || op == &ops::min || gives_position(op))
    return {first_rule(x), attrs[0], {op == &ops::max || op == &ops::argmax ? 1 : 0, 1, 1, 0}};
  const bool is_centred = op != &ops::sum_squares;
  return {fmt::format("Squares<{}, {}>", type, type_name(result)),
          attrs[0],
          {is_centred ? 1 : 0, op == &ops::inverse_deviation ? 1 : 0,
           std::bit_cast<Int>(attrs.as<DeviationAttrs>().eps)},
          is_centred};
}

// A top k is k searches, each for the first after the one before.
KernelPtr prepare_searches(const KernelRequest& request) {
  const Spec& x = request.inputs[0];
  const Reduction search(request, {first_rule(x), last_axis(x)});
  const auto body = [search, k = request.attrs[0],
                     largest = request.attrs[1]](const Buffers& buffers) {
    for (Int found = 0; found < k; ++found) {
      search.run(buffers, {nullptr, buffers.outputs[0], const_cast<void*>(buffers.inputs[0])},
                 {largest, largest, k, found});
    }
  };
  return make_kernel(body, search.workspace_bytes());
}

KernelPtr prepare_softmax(const KernelRequest& request) {
  Gpu& gpu = Gpu::of(request);
  const Spec& x = request.inputs[0];
  const DType dtype = x.dtype();
  const bool logarithm = &request.op == &ops::log_softmax;
  const Int takes_limit = request.attrs[0];
  const Reduction sums(request, {fmt::format("SoftmaxSums<{}>", type_name(dtype)),
                                 last_axis(x),
                                 {logarithm ? 1 : 0, takes_limit}});
  Shape rows = x.shape();
  rows[rows.size() - 1] = 1;
  const Spec row_values(dtype, rows, x.device());
  const std::array specs{x, row_values, row_values};
  detail::Program program{x};
  const int element = program.load(0, dtype);
  const int most = program.load(1, dtype);
  const int total = program.load(2, dtype);
  const auto step = [&](const Op& op, std::vector<int> operands) {
    return program.apply(op, std::move(operands), &op == &ops::equal ? boolean : dtype);
  };
  const int shifted = step(ops::subtract, {element, most});
  int result = logarithm ? step(ops::subtract, {shifted, total})
                         : step(ops::divide, {step(ops::exp, {shifted}), total});
  if (takes_limit != 0)  // An infinite largest value must not be taken from itself.
    result =
        step(ops::where, {step(ops::equal, {element, most}), step(ops::negative, {total}), result});
  program.outputs = {result};
  const SharedKernel normalise = prepare_program(gpu, program, specs);
  const auto body = [=, row_bytes = row_values.bytes()](const Buffers& buffers) {
    std::byte* largest = buffers.workspace + sums.workspace_bytes();
    sums.run(buffers, {largest, largest + row_bytes});
    const std::array<const void*, 3> inputs{buffers.inputs[0], largest, largest + row_bytes};
    normalise->run({inputs.data(), buffers.outputs, nullptr});
  };
  return make_kernel(body, sums.workspace_bytes() + (2 * row_values.bytes()));
}

KernelPtr prepare_check(const KernelRequest& request) {
  const Attrs& attrs = request.attrs;
  const bool is_offset = &request.op == &ops::slice_offset;
  const auto range = attrs.as<IndexRange>();
  const Refusal refuse = [=](const CheckReport& report) {
    if (is_offset) detail::refuse_slice_offset(report.index, attrs[0], attrs[1]);
    range.refuse(report.index, report.position);
  };
  const std::array<Int, 4> bounds{is_offset ? 0 : range.lowest(),
                                  is_offset ? attrs[1] - attrs[0] + 1 : range.size,
                                  !is_offset && range.takes_padding() ? ignored_label : 0};
  const Reduction search(request, {"CheckIndices", ~int64_t{0}, bounds});
  const auto body = [=, gpu = &Gpu::of(request)](const Buffers& buffers) {
    if (const std::optional<Deferral> later = defer_check(refuse)) {
      search.run(buffers, {buffers.outputs[0], later->report, later->halted},
                 {bounds[0], bounds[1], bounds[2], later->check});
      return;
    }
    void* found = buffers.workspace + search.workspace_bytes();
    search.run(buffers, {buffers.outputs[0], found});
    CheckReport report{};
    gpu->download(&report, found, sizeof(report));
    if (report.position >= 0) refuse(report);
  };
  return make_kernel(body, search.workspace_bytes() + int64_t{sizeof(CheckReport)});
}

KernelPtr prepare_running(const KernelRequest& request) {
  const Spec& x = request.inputs[0];
  const Function scan(Gpu::of(request), "sequence.cuh", "ScanParams",
                      fmt::format("running<{}, Running::{}>(p);", with_total(x), request.op.name));
  return make_kernel([scan, length = x.shape().back(), count = x.numel(),
                      last = request.inputs.size() - 1,
                      reverse = request.attrs[0]](const Buffers& buffers) {
    const ScanParams params{buffers.inputs[0],
                            buffers.inputs[last],
                            buffers.outputs[0],
                            count / length,
                            length,
                            reverse};
    scan.launch(&params, params.rows);
  });
}

// A search takes a launch for each of the k, and a sort one for each doubling of its runs.
KernelPtr prepare_top_indices(const KernelRequest& request) {
  const Spec& x = request.inputs[0];
  const int64_t length = x.shape().back();
  const int64_t k = request.attrs[0];
  if (k < length && std::cmp_less_equal(k, 2 * std::bit_width<uint64_t>(length)))
    return prepare_searches(request);
  const Function merge(Gpu::of(request), "sequence.cuh", "MergeParams",
                       fmt::format("merge_runs<{}>(p);", type_name(x.dtype())));
  const auto body = [=, count = x.numel(), descending = request.attrs[1]](const Buffers& buffers) {
    auto* source = reinterpret_cast<Int*>(buffers.workspace);
    Int* spare = source + count;
    for (Int run = 1; run == 1 || run < length; run *= 2, std::swap(source, spare)) {
      const bool is_last = 2 * run >= length;
      const MergeParams params{buffers.inputs[0],
                               source,
                               is_last ? buffers.out<Int>() : spare,
                               count,
                               length,
                               run,
                               descending,
                               is_last ? k : length};
      merge.launch(&params, count);
    }
  };
  return make_kernel(body, 2 * x.numel() * int64_t{sizeof(Int)});
}

}  // namespace

KernelPtr prepare_reduction(const KernelRequest& request) {
  const auto* given = request.attrs.find<detail::FusedReduction>();
  const detail::FusedReduction call =
      given != nullptr ? *given
                       : detail::FusedReduction::of({request.op, request.inputs, request.attrs});
  const std::vector<Spec> results = call.result_specs(request.inputs);
  const Spec x = call.operand_specs(request.inputs)[0];
  std::vector<Spec> inputs(request.inputs.begin(), request.inputs.end());
  if (call.op == &ops::channel_sums) {  // Its centres broadcast along the channels.
    Spec& centres = inputs[call.before.steps[call.operands[2]].input];
    Strides strides = Strides::filled(x.rank(), 0);
    strides[1] = centres.strides()[0];
    centres = Spec(centres.dtype(), x.shape(), strides, x.device());
  }
  const Reduction reduction(Gpu::of(request), rule_of(call.op, call.attrs, x, results[0].dtype()),
                            call, inputs, results);
  const auto body = [reduction, count = results.size(),
                     first = gives_position(call.op) ? 1 : 0](const Buffers& buffers) {
    std::array<void*, 4> outputs{};
    std::copy_n(buffers.outputs, count, outputs.begin() + first);
    reduction.run(buffers, outputs);
  };
  KernelPtr kernel = make_kernel(body, reduction.workspace_bytes());
  kernel->may_overwrite = reduction.overwrites();
  return kernel;
}

int Gpu::fusible_operands(const Op& op) const {
  if (&op == &ops::channel_sums) return 2;
  return static_cast<int>(std::ranges::count(fusible_ops, &op));
}

void add_reductions(KernelTable& table) {
  for (const Op* op : fusible_ops) add(table, prepare_reduction, {op});
  add(table, prepare_top_indices, {&ops::top_indices});
  add(table, prepare_softmax, {&ops::softmax, &ops::log_softmax});
  add(table, prepare_check, {&ops::check_indices, &ops::slice_offset});
  add(table, prepare_running, {&ops::cumsum, &ops::cumprod, &ops::prod, &ops::recurrence});
}

}  // namespace tandem::cuda_backend
