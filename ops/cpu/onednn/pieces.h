// A product as oneDNN primitives for one thread each. oneDNN's own threads would be a second pool,
// and its results are wrong when OpenMP grants fewer than a primitive was made for. So our threads
// share out pieces of the output, with their scratchpads in the workspace.
#pragma once

#include <dnnl.hpp>

#include <functional>
#include <map>

#include "tandem/ops/cpu/gemm/epilogue.h"

namespace tandem::cpu_backend::onednn {

using Desc = dnnl::memory::desc;
using Sizes = dnnl::memory::dims;

const dnnl::engine& engine();
dnnl::primitive_attr with_user_scratchpad();

Desc describe(DType dtype, const Shape& shape, dnnl::memory::format_tag tag);
Desc describe(DType dtype, const Shape& shape, const Strides& strides);

/// oneDNN reads OpenMP's thread count, which belongs to the host, so it is set only for a moment.
class OneThread : detail::Pinned {
 public:
  OneThread();
  ~OneThread();

 private:
  int before_;
};

/// A primitive, with its scratchpad.
class Primitive {
 public:
  explicit Primitive(const dnnl::primitive_desc_base& desc)
      : primitive_(desc.get()), scratchpad_(desc.scratchpad_desc()) {}

  int64_t workspace_bytes() const;
  void run(std::unordered_map<int, dnnl::memory> arguments, std::byte* workspace) const;

 private:
  dnnl::primitive primitive_;
  Desc scratchpad_;
};

/// Some of a tensor, from its element `first` on.
struct Slice {
  Desc desc;
  int64_t first = 0;
};

/// Some of the output's channels, and their weights as the tensor holds them.
struct Panel {
  Range channels;
  Slice weight;
};

/// A piece is one panel of one block of the output's rows.
struct Cut {
  /// For an output whose rows make at most `most_blocks`. With no `channels`, there is one panel.
  Cut(const KernelRequest& request, int64_t most_blocks, int64_t channels);

  Range panel(int64_t channels, int64_t index) const;

  int64_t panels = 1, blocks = 1;
};

class Pieces {
 public:
  /// Gives a piece's primitive, for weights in this layout.
  using Describe = std::function<dnnl::primitive_desc_base(const Desc& weight)>;

  /// The numbers are oneDNN's, for input 0 and for the output. A weight's gradient reads its target
  /// from input 1. Unless it `packs`, the primitives read the weight where it lies.
  Pieces(const KernelRequest& request, int source_argument, int target_argument, bool packs);

  bool has_bias() const { return epilogue_.has_bias(); }

  /// `target` is dense, and starts at a row's first channel. Pieces whose sizes and `padding` are
  /// equal share a primitive. False if oneDNN has none that is worth running.
  bool add(const Panel& panel, const Slice& source, const Slice& target, const Describe& describe,
           const Sizes& padding = {});

  KernelPtr contraction() const;
  /// Each piece gives a term of the sum, in f32. Null if their layouts differ.
  KernelPtr weight_gradient() const;

 private:
  struct Variant {
    Primitive primitive;
    Desc source, weight, bias, target;
  };
  // A panel's weights in one layout, among the packed ones.
  struct Form {
    Slice plain;
    Desc layout;
    int64_t offset;
  };
  struct Piece {
    size_t variant;
    int64_t source_offset, weight_offset, target_offset;
    Range channels;
  };

  bool is_worth_running(const dnnl::primitive_desc_base& desc) const;
  dnnl::primitive_desc_base chosen(const Desc& plain, const Describe& describe) const;
  int64_t offset_of(const Slice& plain, const Desc& layout);
  void run(const Piece& piece, const Buffers& buffers, std::byte* scratch) const;
  void place(const Piece& piece, const std::byte* product, const Buffers& buffers) const;

  DType dtype_, layout_dtype_;
  Spec weight_;
  int64_t channels_;  // Of the output.
  int parts_, threads_;
  int source_argument_, target_argument_;
  bool packs_, is_grouped_, must_beat_widening_;
  Epilogue epilogue_;

  std::map<Key, size_t> known_;  // Places among the variants.
  std::vector<Variant> variants_;
  std::vector<Form> forms_;
  std::vector<Piece> pieces_;
  int64_t packed_bytes_ = 0, scratch_bytes_ = 0, panel_bytes_ = 0;
};

}  // namespace tandem::cpu_backend::onednn
