// The kernels of the control ops, on any device. The host steers them.
#include <numeric>
#include <ranges>

#include "tandem/graph/internal/body_kernel.h"
#include "tandem/graph/internal/control_ops.h"
#include "tandem/runtime/internal/backend.h"
#include "tandem/runtime/internal/rounding.h"

namespace tandem::detail {
namespace {

bool read_flag(const void* flag, Device device) {
  if (device.is_cpu()) return *static_cast<const uint8_t*>(flag) != 0;
  uint8_t value = 0;
  accelerator_of(device).download(&value, flag, 1);
  return value != 0;
}

std::vector<int> first_positions(size_t count) {
  std::vector<int> positions(count);
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

Graph identity_on(std::span<const Spec> specs) {
  Graph graph;
  for (const Spec& spec : specs) graph.arguments.push_back(graph.add_value(spec));
  graph.results = graph.arguments;
  return graph;
}

std::vector<Spec> step_outputs(const KernelRequest& request, size_t carries) {
  std::vector<Spec> specs(request.outputs.begin(), request.outputs.end());
  for (Spec& stack : std::span(specs).subspan(carries)) stack = item_of(stack);
  return specs;
}

// A carry lives in its output. One that a step cannot overwrite takes turns with a spare buffer.
class LoopKernel final : public Kernel {
 public:
  LoopKernel(const KernelRequest& request, ControlInputs counts)
      : device_(request.outputs[0].device()),
        carries_(counts.carries),
        entry_(identity_on(request.inputs.first(carries_)), request.outputs.first(carries_),
               first_positions(carries_)),
        step_(bodies_of(request.attrs).back(), step_outputs(request, carries_),
              first_positions(carries_), carries_ + counts.sequences) {
    reserve(std::max(entry_.workspace_bytes(), step_.workspace_bytes()));
    for (size_t i = 0; i < carries_; ++i) {
      may_overwrite.push_back({static_cast<int>(i), static_cast<int>(i)});
      const int64_t bytes = request.outputs[i].bytes();
      if (!step_.is_in_place(i)) spares_.push_back({i, reserve(bytes), bytes});
    }
    if (&request.op == &ops::while_loop) {
      const Graph& test = bodies_of(request.attrs)[0];
      const Spec flag = test.values[test.results[0]];
      test_ = std::make_unique<BodyKernel>(test, std::span(&flag, 1), std::span<int>(), carries_);
      test_offset_ = reserve(test_->workspace_bytes());
      flag_offset_ = reserve(1);
      return;
    }
    scan_ = request.attrs.as<ScanAttrs>();
    const auto stride = [](const Spec& spec) { return spec.strides()[0] * size_of(spec.dtype()); };
    for (const Spec& sequence : request.inputs.subspan(carries_, counts.sequences))
      sequence_strides_.push_back(stride(sequence));
    for (const Spec& stack : request.outputs.subspan(carries_))
      stack_strides_.push_back(stride(stack));
  }

  void run(const Buffers& buffers) const override {
    BodyKernel::Runner entry(entry_, buffers.inputs, buffers.workspace);
    std::copy_n(buffers.outputs, carries_, entry.results());
    const bool starts_in_spares =
        scan_.length % 2 != 0;  // So that the last step fills the outputs.
    for (const Spare& spare : spares_) {
      if (starts_in_spares) entry.results()[spare.carry] = buffers.workspace + spare.offset;
    }
    entry.run();

    BodyKernel::Runner step(step_, buffers.inputs, buffers.workspace);
    std::copy_n(entry.results(), carries_, step.arguments());
    std::copy_n(buffers.outputs, carries_, step.results());
    for (const Spare& spare : spares_) {
      if (!starts_in_spares) step.results()[spare.carry] = buffers.workspace + spare.offset;
    }
    if (test_) {
      run_while(buffers, step);
    } else {
      run_scan(buffers, step);
    }
  }

 private:
  struct Spare {
    size_t carry;
    int64_t offset, bytes;
  };

  int64_t reserve(int64_t bytes) {
    return std::exchange(workspace_bytes,
                         workspace_bytes + round_up(bytes, backend_of(device_).traits.alignment));
  }

  void advance(BodyKernel::Runner& step) const {
    step.run();
    for (const Spare& spare : spares_)
      std::swap(step.arguments()[spare.carry], step.results()[spare.carry]);
  }

  void run_scan(const Buffers& buffers, BodyKernel::Runner& step) const {
    for (int64_t done = 0; done < scan_.length; ++done) {
      const int64_t index = scan_.is_reversed != 0 ? scan_.length - 1 - done : done;
      for (size_t i = carries_; const int64_t stride : sequence_strides_) {
        step.arguments()[i] = const_cast<std::byte*>(buffers.in<std::byte>(i)) + (index * stride);
        ++i;
      }
      for (size_t i = carries_; const int64_t stride : stack_strides_) {
        step.results()[i] = buffers.out<std::byte>(i) + (index * stride);
        ++i;
      }
      advance(step);
    }
  }

  void run_while(const Buffers& buffers, BodyKernel::Runner& step) const {
    BodyKernel::Runner test(*test_, buffers.inputs, buffers.workspace + test_offset_);
    test.results()[0] = buffers.workspace + flag_offset_;
    while (true) {
      std::copy_n(step.arguments(), carries_, test.arguments());
      test.run();
      if (!read_flag(test.results()[0], device_)) break;
      advance(step);
    }
    for (const Spare& spare : spares_)
      copy_bytes(buffers.outputs[spare.carry], step.arguments()[spare.carry], spare.bytes, device_);
  }

  Device device_;
  size_t carries_;
  BodyKernel entry_;  // Lays out the first carries.
  BodyKernel step_;
  std::vector<Spare> spares_;

  ScanAttrs scan_{};
  std::vector<int64_t> sequence_strides_, stack_strides_;  // In bytes.

  std::unique_ptr<BodyKernel> test_;  // Of a while_loop.
  int64_t test_offset_ = 0, flag_offset_ = 0;
};

// The argument that a result is, or that it comes from by updates, as of a Variable's slices.
int argument_behind(const Graph& body, ValueId value, const Spec& output) {
  for (const Node& node : body.nodes | std::views::reverse) {
    const auto position = std::ranges::find(node.outputs, value) - node.outputs.begin();
    if (position == std::ssize(node.outputs)) continue;
    const auto like_it = [&](ValueId input) { return body.values[input] == output; };
    const auto source = std::ranges::find_if(node.inputs, like_it);
    if (source == node.inputs.end()) return BodyKernel::none;
    value = position < std::ssize(node.inputs) && like_it(node.inputs[position])
                ? node.inputs[position]
                : *source;
  }
  const auto found = std::ranges::find(body.arguments, value);
  return found != body.arguments.end() && body.values[value] == output
             ? static_cast<int>(found - body.arguments.begin())
             : BodyKernel::none;
}

std::vector<int> replaced_captures(const KernelRequest& request) {
  std::vector<int> replaced;
  for (size_t i = 0; i < request.outputs.size(); ++i) {
    int choice = BodyKernel::none;
    for (const Graph& body : bodies_of(request.attrs)) {
      const int argument = argument_behind(body, body.results[i], request.outputs[i]);
      if (argument == BodyKernel::none || std::ranges::count(replaced, argument) != 0) continue;
      if (choice == BodyKernel::none || body.results[i] == body.arguments[argument])
        choice = argument;
    }
    replaced.push_back(choice);
  }
  return replaced;
}

class CondKernel final : public Kernel {
 public:
  CondKernel(const KernelRequest& request, const std::vector<int>& replaced)
      : device_(request.outputs[0].device()),
        outputs_(request.outputs.size()),
        if_true_(bodies_of(request.attrs)[0], request.outputs, replaced),
        if_false_(bodies_of(request.attrs)[1], request.outputs, replaced) {
    workspace_bytes = std::max(if_true_.workspace_bytes(), if_false_.workspace_bytes());
    for (size_t i = 0; i < outputs_; ++i) {
      if (if_true_.is_in_place(i) && if_false_.is_in_place(i))
        may_overwrite.push_back({static_cast<int>(i), 1 + replaced[i]});
    }
  }

  void run(const Buffers& buffers) const override {
    BodyKernel::Runner branch(read_flag(buffers.inputs[0], device_) ? if_true_ : if_false_,
                              buffers.inputs + 1, buffers.workspace);
    std::copy_n(buffers.outputs, outputs_, branch.results());
    branch.run();
  }

 private:
  Device device_;
  size_t outputs_;
  BodyKernel if_true_, if_false_;
};

}  // namespace

KernelPtr prepare_loop(const KernelRequest& request) {
  return std::make_unique<LoopKernel>(request, ControlInputs::of(request.op, request.attrs));
}

KernelPtr prepare_cond(const KernelRequest& request) {
  return std::make_unique<CondKernel>(request, replaced_captures(request));
}

}  // namespace tandem::detail
