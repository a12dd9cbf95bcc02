// A product with a large [out,in] weight, which is read where it lies, so that it is held once and
// in its own dtype. The GEMM core computes the transposed product: the weight is its A, widened a
// few rows at a time if need be, and the input is packed as its B.
#include "tandem/ops/cpu/gemm/few_rows.h"
#include "tandem/ops/cpu/gemm/gemm.h"
#include "tandem/ops/matmul.h"

namespace tandem::cpu_backend {
namespace {

// From one row of a batch of matrices to the next, if that is the same throughout.
std::optional<int64_t> row_pitch(const Spec& x) {
  std::optional<int64_t> pitch;
  int64_t rows = 1;
  for (int axis = x.rank() - 2; axis >= 0; rows *= x.shape()[axis--]) {
    if (x.shape()[axis] == 1) continue;
    if (!pitch) pitch = x.strides()[axis];
    if (x.strides()[axis] != *pitch * rows) return std::nullopt;
  }
  return pitch.value_or(0);
}

class InPlaceProduct final : public Kernel {
 public:
  explicit InPlaceProduct(const KernelRequest& request)
      : depth_(request.inputs[1].shape()[0]),
        columns_(request.inputs[1].shape()[1]),
        rows_(request.outputs[0].numel() / columns_),
        input_pitch_(row_pitch(request.inputs[0]).value_or(0)),
        input_step_(request.inputs[0].strides().back()),
        weight_pitch_(request.inputs[1].strides()[1]),
        weight_bytes_(size_of(request.inputs[1].dtype())),
        weight_dtype_(request.inputs[1].dtype()),
        widen_(weight_bytes_ == 2 ? conversion(request.inputs[1].dtype(), f32) : nullptr),
        bands_(ceil_div(rows_, band_rows)),
        parts_(parts_for_product(request.threads, static_cast<double>(std::max(rows_, tile_rows)) *
                                                      static_cast<double>(depth_ * columns_))),
        epilogue_(request) {
    workspace_bytes = (parts_ * int64_t{sizeof(Scratch)}) +
                      (round_up(std::min(rows_, band_rows), width_) * depth_ * 4);
    may_overwrite = epilogue_.overwrites(false);
  }

  void run(const Buffers& buffers) const override {
    auto* scratch = reinterpret_cast<Scratch*>(buffers.workspace);
    auto* packed = reinterpret_cast<float*>(scratch + parts_);
    const int64_t strips = round_up(ceil_div(columns_, strip), parts_);
    for (int64_t band = 0; band < bands_; ++band) {
      Range rows = piece_of(rows_, bands_, band, width_);
      const int64_t spare = spare_rows(rows.size);
      rows.size -= spare;
      const int64_t panels = ceil_div(rows.size, width_);
      parallel_each(useful_parts(parts_, rows.size * depth_, panels), panels, [&](int64_t panel) {
        const float* first =
            buffers.in<float>(0) + ((rows.begin + (panel * width_)) * input_pitch_);
        pack_panel<float>({first, input_step_, input_pitch_}, depth_, rows.size - (panel * width_),
                          width_, packed + (panel * width_ * depth_));
      });
      share_tasks(parts_, strips, [&](int64_t task, int part) {
        const Range columns = piece_of(columns_, strips, task, 16);
        multiply_strip(buffers.in<std::byte>(1), packed, rows.size, columns, scratch[part]);
        store(buffers, rows, columns, scratch[part], spare);
      });
    }
  }

 private:
  // A task is up to this many of the weight's rows, which are the output's columns, by a band of
  // rows.
  static constexpr int64_t strip = 16 * tile_rows;
  static constexpr int64_t band_rows = Epilogue::max_rows;
  static constexpr int64_t sums_pitch = packed_pitch(band_rows);
  static constexpr int64_t widened_pitch = packed_pitch(max_block_depth);

  struct Scratch {
    std::array<float, strip * sums_pitch> sums;
    std::array<float, strip * widened_pitch> widened;
  };

  // A few rows past the last panel would cost half of one. They take dot products with the strip
  // while that is in the cache.
  int64_t spare_rows(int64_t rows) const {
    const int64_t spare = rows % std::min<int64_t>(width_, 16);
    return input_step_ == 1 && spare < rows && spare <= 5 ? spare : 0;
  }

  void multiply_strip(const std::byte* weight, const float* packed, int64_t rows, Range columns,
                      Scratch& scratch) const {
    const int64_t pitch = weight_pitch_ * weight_bytes_;
    weight += columns.begin * pitch;
    std::array<int64_t, strip> offsets;
    for (int64_t i = 0; i < strip; ++i) offsets[i] = i * sums_pitch;
    const int64_t steps = ceil_div(depth_, max_block_depth);
    for (int64_t step = 0; step < steps; ++step) {
      const Range depths = piece_of(depth_, steps, step, 16);
      const std::byte* first = weight + (depths.begin * weight_bytes_);
      MatrixView<float> a{reinterpret_cast<const float*>(first), weight_pitch_, 1};
      if (widen_ != nullptr) {
        for (int64_t i = 0; i < columns.size; ++i) {
          const void* source = first + (i * pitch);
          widen_(&source, &scratch.widened[i * widened_pitch], depths.size);
        }
        a = {scratch.widened.data(), widened_pitch, 1};
      }
      multiply(Block<float>{
          .size = {columns.size, round_up(rows, std::min<int64_t>(width_, 8)), depths.size},
          .a = a,
          .b = {packed + (depths.begin * width_), width_ * depth_},
          .c = {scratch.sums.data(), offsets.data()},
          .finish = {.partial = step == 0 ? nullptr : scratch.sums.data()},
          .next_a = {weight + (columns.size * (pitch + (depths.begin * weight_bytes_))),
                     static_cast<size_t>(columns.size * depths.size * weight_bytes_)}});
    }
  }

  void store(const Buffers& buffers, Range rows, Range columns, Scratch& scratch,
             int64_t spare) const {
    float* upright = scratch.widened.data();
    copy_matrix<float>({scratch.sums.data(), 1, sums_pitch}, rows.size, columns.size, upright,
                       columns.size);
    if (spare > 0) {
      multiply(FewRows{
          buffers.in<float>(0) + ((rows.begin + rows.size) * input_pitch_), input_pitch_,
          buffers.in<std::byte>(1) + (columns.begin * weight_pitch_ * weight_bytes_), weight_pitch_,
          weight_dtype_, spare, columns.size, depth_, upright + (rows.size * columns.size)});
      rows.size += spare;
    }
    std::array<int64_t, band_rows> offsets;
    for (int64_t row = 0; row < rows.size; ++row) offsets[row] = (rows.begin + row) * columns_;
    const auto used = std::span(offsets).first(rows.size);
    finish_rows({upright, columns.size, 1}, used, columns, epilogue_.in_registers<float>(buffers),
                buffers.out<float>());
    epilogue_.finish(buffers, used, columns);
  }

  int64_t depth_, columns_, rows_, input_pitch_, input_step_, weight_pitch_, weight_bytes_;
  DType weight_dtype_;
  Routine widen_;
  int64_t width_ = panel_width();
  int64_t bands_;
  int parts_;
  Epilogue epilogue_;
};

KernelPtr few_rows(const KernelRequest& request, int64_t rows) {
  constexpr int64_t most_columns = 384;
  const Spec& weight = request.inputs[1];
  const int64_t depth = weight.shape()[0];
  const int64_t columns = weight.shape()[1];
  const int64_t pitch = weight.strides()[1];
  const int64_t input_pitch = row_pitch(request.inputs[0]).value_or(0);
  const int parts = useful_parts(request.threads, weight.numel() / 8);
  const int64_t strips = round_up(rows == 1 ? 1 : ceil_div(columns, most_columns), parts);
  const Epilogue epilogue(request);
  KernelPtr kernel = make_kernel([=, dtype = weight.dtype()](const Buffers& buffers) {
    std::array<int64_t, FewRows::most> offsets;
    for (int64_t row = 0; row < rows; ++row) offsets[row] = row * columns;
    const auto used = std::span(offsets).first(rows);
    const Finish<float> finish = epilogue.in_registers<float>(buffers);
    share_tasks(parts, strips, [&](int64_t strip, int) {
      const Range own = piece_of(columns, strips, strip, 16);
      if (rows == 1) {
        multiply(RowProduct{buffers.in<float>(0),
                            {buffers.inputs[1], 1, pitch},
                            dtype,
                            depth,
                            own,
                            buffers.out<float>(),
                            0,
                            finish});
      } else {
        std::array<float, FewRows::most * most_columns> sums;
        multiply(FewRows{buffers.in<float>(0), input_pitch,
                         buffers.in<std::byte>(1) + (own.begin * pitch * size_of(dtype)), pitch,
                         dtype, rows, own.size, depth, sums.data()});
        finish_rows({sums.data(), own.size, 1}, used, own, finish, buffers.out<float>());
      }
      epilogue.finish(buffers, used, own);
    });
  });
  kernel->may_overwrite = epilogue.overwrites(false);
  return kernel;
}

}  // namespace

bool reads_weight_in_place(const KernelRequest& request) {
  if (&request.op != &ops::matmul || request.settings.library == KernelLibrary::onednn)
    return false;
  const Spec& x = request.inputs[0];
  const Spec& weight = request.inputs[1];
  // A packed copy of a smaller weight costs little, and saves the transposing.
  const int64_t least_elements = weight.dtype() == f32 ? (1 << 18) + 1 : 1 << 16;
  return compute_dtype(weight.dtype()) == f32 &&
         (x.dtype() == f32 || x.dtype() == weight.dtype()) && weight.rank() == 2 &&
         weight.strides()[0] == 1 && weight.numel() >= least_elements &&
         std::min(weight.shape()[0], weight.shape()[1]) >= 128 && row_pitch(x);
}

KernelPtr prepare_in_place(const KernelRequest& request) {
  const Spec& x = request.inputs[0];
  const int64_t rows = x.numel() / x.shape().back();
  if (rows <= FewRows::most && x.strides().back() == 1) return few_rows(request, rows);
  return std::make_unique<InPlaceProduct>(request);
}

}  // namespace tandem::cpu_backend
