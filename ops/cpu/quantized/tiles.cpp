// The register tiles of a quantised product: a group of rows by a few panels.
#include "tandem/ops/cpu/quantized/kernels.h"

#define HWY_TARGET_INCLUDE "tandem/ops/cpu/quantized/tiles.cpp"
#include "tandem/ops/cpu/quantized/dots.h"

namespace tandem::cpu_backend {
TANDEM_BEGIN_PER_TARGET

using namespace blocks;

constexpr int64_t panel_vectors = panel_rows / lanes;

// Gives the sum of the codes. The scale is NaN if a value is not finite.
int32_t round_block(const float* values, RoundedBlock& target) {
  const hn::Rebind<int8_t, Tag> bytes;
  Vector largest = hn::Zero(Tag{});
  Vector faults = largest;
  for (int64_t i = 0; i < block_columns; i += lanes) {
    const Vector x = hn::LoadU(Tag{}, values + i);
    largest = hn::Max(largest, hn::Abs(x));
    faults = hn::MulAdd(x, hn::Zero(Tag{}), faults);
  }
  const float most = hn::GetLane(hn::MaxOfLanes(Tag{}, largest));
  target.scale = (most / 127) + hn::GetLane(hn::SumOfLanes(Tag{}, faults));
  if (!(target.scale > 0)) {
    target.codes.fill(0);
    return 0;
  }
  Vector sums = hn::Zero(Tag{});
  for (int64_t i = 0; i < block_columns; i += lanes) {
    const Vector share = hn::Div(hn::LoadU(Tag{}, values + i), hn::Set(Tag{}, most));
    const auto codes = hn::NearestInt(hn::Mul(share, hn::Set(Tag{}, 127)));
    hn::StoreU(hn::DemoteTo(bytes, codes), bytes, &target.codes[i]);
    sums = hn::Add(sums, hn::ConvertTo(Tag{}, codes));
  }
  return static_cast<int32_t>(hn::GetLane(hn::SumOfLanes(Tag{}, sums)));
}

template <class Dots>
void round_group(const float* values, int64_t rows, int64_t columns, RoundedBlock* target) {
  for (int64_t column = 0; column < columns; column += block_columns) {
    for (int64_t row = 0; row < rows; ++row, ++target) {
      const float* block = values + (row * columns) + column;
      std::array<float, block_columns> padded;
      if (columns - column < block_columns) {
        padded.fill(0);
        std::copy_n(block, columns - column, padded.begin());
        block = padded.data();
      }
      target->first_sum = Dots::first_sum(round_block(block, *target));
    }
  }
}

template <class V>
HWY_INLINE V loaded(const void* source) {
  V vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

struct Tile {
  int64_t row, panel;
  int64_t panel_step;  // From one of its panels to the next.
  int64_t panels;      // Any more repeat the first, and are not stored.
};

// Adds one line of codes. It is the tile's vector `index`, for each row.
template <class Dots, int Rows, int Vectors>
HWY_INLINE void add_line(Ints (&sums)[Vectors][Rows], int index, Words codes,
                         const RoundedBlock* rounded, int64_t column) {
  const auto weights = Dots::prepared(codes);
#pragma GCC unroll 4
  for (int row = 0; row < Rows; ++row) {
    sums[index][row] = Dots::added(sums[index][row], weights,
                                   Words{} + loaded<uint32_t>(&rounded[row].codes[column]));
  }
}

template <class Dots, DType Codes, int Rows, int Panels>
void run_tile(const QuantizedProduct& product, const Tile& tile) {
  constexpr int vectors = Panels * panel_vectors;
  constexpr int64_t lines = lines_of(Codes);
  const int64_t blocks = product.size.blocks();
  std::array<int64_t, Panels> first_blocks;
  for (int i = 0; i < Panels; ++i)
    first_blocks[i] = (tile.panel + (i < tile.panels ? i * tile.panel_step : 0)) * blocks;
  const RoundedBlock* rounded = product.rounded + (tile.row * blocks);
  HWY_ALIGN float totals[Rows][vectors * lanes] = {};

  for (int64_t block = 0; block < blocks; ++block, rounded += Rows) {
    Ints sums[vectors][Rows];
    const uint8_t* codes[Panels];
#pragma GCC unroll 8
    for (int i = 0; i < vectors; ++i) {
      codes[i / panel_vectors] =
          product.codes + ((first_blocks[i / panel_vectors] + block) * lines * line_bytes);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) sums[i][row] = Ints{} + rounded[row].first_sum;
    }
#pragma GCC unroll 1
    for (int64_t line = 0; line < lines; ++line) {
      Words bits[vectors];
#pragma GCC unroll 8
      for (int i = 0; i < vectors; ++i) {
        bits[i] = loaded<Words>(codes[i / panel_vectors] + (line * line_bytes) +
                                (i % panel_vectors * sizeof(Words)));
        add_line<Dots>(sums, i, Codes == i8 ? bits[i] : bits[i] & 0x0f0f'0f0fU, rounded,
                       line * lane_codes);
      }
      if constexpr (Codes == u8) {
#pragma GCC unroll 8
        for (int i = 0; i < vectors; ++i)
          add_line<Dots>(sums, i, (bits[i] >> 4) & 0x0f0f'0f0fU, rounded,
                         (line + lines) * lane_codes);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < vectors; ++i) {
      const Vector scales = load_floats(
          Tag{}, product.scales + ((first_blocks[i / panel_vectors] + block) * panel_rows) +
                     (i % panel_vectors * lanes));
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        const Ints sum = Dots::finished(sums[i][row]);
        const Vector term = hn::ConvertTo(Tag{}, loaded<hn::Vec<hn::RebindToSigned<Tag>>>(&sum));
        float* total = &totals[row][i * lanes];
        hn::Store(hn::MulAdd(term, hn::Mul(scales, hn::Set(Tag{}, rounded[row].scale)),
                             hn::Load(Tag{}, total)),
                  Tag{}, total);
      }
    }
  }

  for (int64_t i = 0; i < tile.panels; ++i) {
    const int64_t column = (tile.panel + (i * tile.panel_step)) * panel_rows;
    const int64_t count = std::min(panel_rows, product.size.rows - column);
    float* target = product.output + (tile.row * product.size.rows) + column;
    for (int row = 0; row < Rows; ++row, target += product.size.rows) {
      if (count == panel_rows) {
        std::memcpy(target, &totals[row][i * panel_rows], panel_rows * sizeof(float));
      } else {
        std::copy_n(&totals[row][i * panel_rows], count, target);
      }
    }
  }
}

template <class Dots, DType Codes>
void multiply(const QuantizedProduct& product, Range panels) {
  // One row reads panels that lie far apart, since several streams draw more from memory than one.
  constexpr int streams = lanes < 8 ? 1 : 4;
  constexpr int abreast = lanes < 16 ? 1 : 4;
  if (product.rows == 1) {
    const int64_t share = ceil_div(panels.size, streams);
    for (int64_t i = 0; i < share; ++i)
      run_tile<Dots, Codes, 1, streams>(
          product, {0, panels.begin + i, share, ceil_div(panels.size - i, share)});
    return;
  }
  static constexpr std::array tiles{
      run_tile<Dots, Codes, 1, streams>, run_tile<Dots, Codes, 2, abreast>,
      run_tile<Dots, Codes, 3, abreast>, run_tile<Dots, Codes, 4, abreast>};
  const int64_t panel_bytes = product.size.blocks() * lines_of(Codes) * line_bytes;
  const int64_t groups = ceil_div(product.rows, group_rows);
  for (int64_t i = 0; i < panels.size; i += abreast) {
    const int64_t panel = panels.begin + i;
    Upcoming next(product.codes + ((panel + abreast) * panel_bytes), abreast * panel_bytes);
    const int64_t lines = groups < 4 ? 0 : ceil_div(next.lines(), groups);
    for (int64_t row = 0; row < product.rows; row += group_rows) {
      next.fetch(lines);
      tiles[std::min(group_rows, product.rows - row) - 1](
          product, {row, panel, 1, std::min<int64_t>(abreast, panels.size - i)});
    }
  }
}

template <template <DType> class Dots>
QuantizedRoutines routines_with(DType codes) {
  if (codes == i8) return {round_group<Dots<i8>>, multiply<Dots<i8>, i8>};
  return {round_group<Dots<u8>>, multiply<Dots<u8>, u8>};
}

QuantizedRoutines best_routines(DType codes) {
#if TANDEM_X86_VECTORS
  return has_vnni() ? routines_with<VnniDots>(codes) : routines_with<PairDots>(codes);
#else
  return routines_with<PlainDots>(codes);
#endif
}

TANDEM_END_PER_TARGET

#if HWY_ONCE
QuantizedRoutines quantized_routines(DType codes) { return TANDEM_WIDEST(best_routines)(codes); }
#endif

}  // namespace tandem::cpu_backend
