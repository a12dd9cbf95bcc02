// Convolutions that each alone read the one before, run a line of pixels at a time. What lies
// between them never leaves a core's cache. Only a graph on the CPU has such a call.
#pragma once

#include <optional>

#include "tandem/runtime/op.h"

namespace tandem {
namespace detail {

struct ConvChain {
  /// A call of conv2d.
  struct Link {
    Attrs attrs;
    std::vector<Spec> inputs;
    Spec output;

    /// Of its packed weight. Nothing, if its kernel cannot run a line at a time.
    std::optional<int64_t> packed_bytes() const;
    /// Of the input's lines that one line of the output reads.
    int64_t window_bytes() const;
  };

  Key key() const;
  std::string text() const;

  std::vector<Link> links;
};

}  // namespace detail

namespace ops {
/// From the links' weights, it gives their packed forms, one after another.
extern const Op pack_chain;
/// It takes the first image, those packed weights, and then each link's inputs after its weight.
extern const Op conv_chain;
}  // namespace ops

}  // namespace tandem
