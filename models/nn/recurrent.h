// Recurrent layers, with PyTorch's names, gate order and initialisation. Their input is
// [steps,batch,size], or [steps,size] for one sample. In a trace, each pass over it is one scan.
#pragma once

#include "tandem/models/nn/module.h"

namespace tandem::nn {

struct RecurrentOptions {
  int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;  ///< Whether the input and the output are [batch,steps,size].
  double dropout = 0;        ///< Between layers, in training mode.
  bool bidirectional = false;
  int64_t proj_size = 0;  ///< Unless it is 0, an LSTM projects its output to this size.
  /// Without it, the output has no axis of steps: it is what each direction gives last.
  bool return_sequences = true;
  DType dtype = f32;
};

/// The weights of an LSTM or a GRU, and its passes over the input.
class RecurrentLayers {
 public:
  /// Of one direction of one layer.
  struct Weights {
    Variable weight_ih, weight_hh;
    std::optional<Variable> bias_ih = {}, bias_hh = {}, weight_hr = {};
  };

  int64_t input_size, hidden_size;
  RecurrentOptions options;
  std::vector<Weights> weights;  ///< By layer, and then by direction.

 protected:
  enum class Kind : uint8_t { lstm, gru };

  RecurrentLayers(Kind kind, int64_t input_size, int64_t hidden_size,
                  const RecurrentOptions& options);
  void list_weights(Members& m);
  /// Gives the output, and replaces the state with the last one.
  Tensor run(Tensor x, std::span<Tensor> state, const Tensor& lengths, bool is_training) const;

 private:
  const char* name() const { return kind_ == Kind::lstm ? "LSTM" : "GRU"; }
  int64_t directions() const { return options.bidirectional ? 2 : 1; }
  int64_t output_size() const { return options.proj_size > 0 ? options.proj_size : hidden_size; }
  Tensor start_of(size_t part, const Tensor& given, const Tensor& x, bool has_batch) const;

  Kind kind_;
};

// A state's tensors are [layers * directions,batch,size]. One that is undefined stands for zeros.
// `lengths` has each sample's number of steps. Those after it are padding: they leave the state as
// it is and give zeros, as in a packed sequence of PyTorch's.

struct LSTM : Module<LSTM>, RecurrentLayers {
  /// The output and the memory, or PyTorch's `h` and `c`.
  using State = std::pair<Tensor, Tensor>;

  LSTM(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {});
  void members(Members& m) { list_weights(m); }
  Tensor forward(const Tensor& x) const { return forward(x, {}).first; }
  /// The output and the last state.
  std::pair<Tensor, State> forward(const Tensor& x, const State& start,
                                   const Tensor& lengths = {}) const;
};

struct GRU : Module<GRU>, RecurrentLayers {
  using State = Tensor;

  GRU(int64_t input_size, int64_t hidden_size, const RecurrentOptions& options = {});
  void members(Members& m) { list_weights(m); }
  Tensor forward(const Tensor& x) const { return forward(x, {}).first; }
  /// The output and the last state.
  std::pair<Tensor, State> forward(const Tensor& x, const State& start,
                                   const Tensor& lengths = {}) const;
};

}  // namespace tandem::nn
