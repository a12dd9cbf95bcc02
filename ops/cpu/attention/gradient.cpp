// The gradient of attention, which makes each block of weights again from the statistics (Dao et
// al., 2022). A team of threads works on one head. Each member takes a band of rows, and in each
// round a different share of the blocks of keys, so that no two add to the same sum at once, and
// the order of every sum is fixed.
#include "tandem/ops/cpu/attention/heads.h"

namespace tandem::cpu_backend::attending {
namespace {

template <class T>
class Gradient final : public Kernel {
 public:
  explicit Gradient(const KernelRequest& request)
      : p_(request), parts_(p_.parts_for(request.threads, 3, p_.keys)) {
    Carver sums;
    KeySums(p_, sums);
    sums_bytes_ = sums.bytes();
    // Threads work alone, which needs no rounds, if the heads divide evenly and their sums are
    // small.
    constexpr int64_t most_bytes = int64_t{8} << 20U;
    const bool is_even = p_.heads % parts_ == 0 || p_.heads >= tasks_per_part * parts_;
    team_ = is_even && parts_ * sums_bytes_ <= most_bytes ? 1 : parts_;
    constexpr int64_t longest_band = 128;
    band_ = std::clamp(round_up(ceil_div(p_.rows, team_), p_.panel), p_.panel, longest_band);
    part_bytes_ = Scratch(p_, band_, Carver()).bytes;
    workspace_bytes = (parts_ * part_bytes_) + (parts_ / team_ * sums_bytes_);
  }

  void run(const Buffers& buffers) const override {
    share_tasks(parts_ / team_, p_.heads, [&](int64_t index, int team) {
      Carver carver(buffers.workspace + (parts_ * part_bytes_) + (team * sums_bytes_));
      differentiate(Head<T>(p_, buffers, index), KeySums(p_, carver),
                    buffers.workspace + (team * part_bytes_));
    });
  }

 private:
  struct KeySums {
    KeySums(const Problem<T>& p, Carver& carver)
        : keys(carver.take<T>(p.keys * p.pitch)), values(carver.take<T>(p.keys * p.value_pitch)) {}
    T *keys, *values;
  };

  // A slope is a gradient. `upstream` is that of the output.
  struct Scratch : ScoreScratch<T> {
    Scratch(const Problem<T>& p, int64_t band, Carver carver)
        : ScoreScratch<T>(p, carver),
          pitch(band + p.panel),
          query_rows(carver.take<T>(band * p.pitch)),
          query_panels(carver.take<T>(band * p.pitch)),
          query_sums(carver.take<T>(band * p.pitch)),
          upstream_rows(carver.take<T>(band * p.value_pitch)),
          upstream_panels(carver.take<T>(band * p.value_pitch)),
          largest(carver.take<T>(band)),
          share(carver.take<T>(band)),
          mean_slope(carver.take<T>(band)),
          weight_slopes(carver.take<T>(block_keys * p.panel)),
          weights(carver.take<T>(block_keys * pitch)),
          score_slopes(carver.take<T>(block_keys * pitch)),
          bytes(carver.bytes()) {}

    int64_t pitch;  // Of the last two. A power of two would crowd a few sets of the cache.
    T *query_rows, *query_panels, *query_sums, *upstream_rows, *upstream_panels;
    T *largest, *share, *mean_slope;
    T *weight_slopes, *weights, *score_slopes;
    int64_t bytes;
  };

  void differentiate(const Head<T>& head, const KeySums& sums, std::byte* workspace) const {
    parallel_for(team_, p_.keys, [&](int64_t begin, int64_t end, int) {
      std::fill(sums.keys + (begin * p_.pitch), sums.keys + (end * p_.pitch), T{0});
      std::fill(sums.values + (begin * p_.value_pitch), sums.values + (end * p_.value_pitch), T{0});
    });
    for (int64_t wave = 0; wave < p_.rows; wave += team_ * band_) {
      for (int64_t round = 0; round < team_; ++round) {
        parallel_each(team_, team_, [&](int64_t member) {
          const int64_t first = wave + (member * band_);
          if (first >= p_.rows) return;
          const Range band{first, std::min(band_, p_.rows - first)};
          const Scratch s(p_, band_, Carver(workspace + (member * part_bytes_)));
          if (round == 0) start(head, band, s);
          const int64_t end = head.keys_of(first + band.size - 1);
          for (int64_t at = (member + round) % team_ * block_keys; at < end;
               at += team_ * block_keys)
            add_block(head, band, {at, std::min(block_keys, end - at)}, s, sums);
          if (round == team_ - 1) finish(head, band, s);
        });
      }
    }
    parallel_each(team_, p_.keys, [&](int64_t i) {
      head.write(key_gradient, i, sums.keys + (i * p_.pitch), p_.width);
      head.write(value_gradient, i, sums.values + (i * p_.value_pitch), p_.value_width);
    });
  }

  void start(const Head<T>& head, Range band, const Scratch& s) const {
    const int64_t padded = round_up(band.size, p_.panel);
    const int64_t pitch = p_.value_pitch;
    head.read_queries(band, padded, s.query_rows);
    for (int64_t i = 0; i < padded; ++i) {
      std::array<T, 2> known{0, 0};
      if (i < band.size) head.read(statistics, band.begin + i, {0, 2}, known.data(), 2);
      s.largest[i] = known[0];
      s.share[i] = known[1];
      T* const slopes = s.upstream_rows + (i * pitch);
      if (known[1] == 0) {  // It sees no key, so nothing passes through it.
        std::fill_n(slopes, pitch, T{0});
      } else {
        head.read(upstream, band.begin + i, {0, p_.value_width}, slopes, pitch);
      }
    }
    for (int64_t i = 0; i < padded; i += p_.panel) {
      transpose(s.query_rows + (i * p_.pitch), p_.pitch, p_.panel, p_.width,
                s.query_panels + (i * p_.pitch), p_.panel);
      transpose(s.upstream_rows + (i * pitch), pitch, p_.panel, p_.value_width,
                s.upstream_panels + (i * pitch), p_.panel);
      find_mean_slopes(head, {band.begin + i, std::min(p_.panel, band.size - i)}, i, s);
    }
    std::fill_n(s.query_sums, padded * p_.pitch, T{0});
  }

  // The diagonal of the product that gives the weights' slopes, with outputs in place of values. So
  // where one key has all the weight, the two cancel exactly.
  void find_mean_slopes(const Head<T>& head, Range rows, int64_t place, const Scratch& s) const {
    const int64_t pitch = p_.value_pitch;
    for (int64_t i = 0; i < rows.size; ++i)
      head.read(output, rows.begin + i, {0, p_.value_width}, s.values + (i * pitch), pitch);
    p_.routines.multiply({rows.size, p_.panel, p_.value_width, s.values, pitch, 1,
                          s.upstream_panels + (place * pitch), p_.panel, s.weight_slopes,
                          p_.panel});
    for (int64_t i = 0; i < p_.panel; ++i) {
      const bool sees_keys = i < rows.size && s.share[place + i] != 0;
      s.mean_slope[place + i] = sees_keys ? s.weight_slopes[i * (p_.panel + 1)] : 0;
    }
  }

  // They are summed in the forward pass's order, or the weights would not add up to 1.
  void score_few_rows(const Head<T>& head, Range rows, const T* queries, Range block, const T* keys,
                      const Scratch& s) const {
    T* const by_row = s.weight_slopes;
    std::fill_n(by_row, p_.panel * block_keys, T{0});
    p_.routines.for_rows_of(dtype_of<T>())
        .score(queries, rows.size, {keys, block.size, p_.pitch, keys}, by_row, block_keys);
    transpose(by_row, block_keys, p_.panel, block.size, s.scores, p_.panel);
    head.hide(rows, block, true, s);
  }

  void add_block(const Head<T>& head, Range band, Range block, const Scratch& s,
                 const KeySums& sums) const {
    const Routines<T>& routines = p_.routines;
    const int64_t panel = p_.panel;
    const T* keys = head.block(key, block, s.keys);
    const T* values = head.block(value, block, s.values);
    int64_t skipped = 0;
    for (int64_t i = 0; i < band.size; i += panel) {
      const Range rows{band.begin + i, std::min(panel, band.size - i)};
      const int64_t seen =
          std::min(block.size, head.keys_of(rows.begin + rows.size - 1) - block.begin);
      if (seen <= 0) {
        skipped += panel;
        continue;
      }
      if (p_.are_few(rows)) {
        score_few_rows(head, rows, s.query_rows + (i * p_.pitch), {block.begin, seen}, keys, s);
      } else {
        head.score_panel(rows, s.query_panels + (i * p_.pitch), {block.begin, seen}, keys, s);
      }
      routines.multiply({seen, panel, p_.value_width, values, p_.value_pitch, 1,
                         s.upstream_panels + (i * p_.value_pitch), panel, s.weight_slopes, panel});
      routines.differentiate(s.scores, s.weight_slopes, seen,
                             {s.largest + i, s.share + i, s.mean_slope + i}, s.weights + i,
                             s.score_slopes + i, s.pitch);
      routines.multiply({p_.width, panel, seen, keys, 1, p_.pitch, s.score_slopes + i, s.pitch,
                         s.query_sums + (i * p_.pitch), panel, true});
      for (int64_t j = seen; j < block.size; ++j) {
        std::fill_n(s.weights + (j * s.pitch) + i, panel, T{0});
        std::fill_n(s.score_slopes + (j * s.pitch) + i, panel, T{0});
      }
    }
    const auto add_up = [&](const T* by_key, const T* rows, T* target, int64_t pitch) {
      routines.multiply({block.size, pitch, band.size - skipped, by_key + skipped, s.pitch, 1,
                         rows + (skipped * pitch), pitch, target + (block.begin * pitch), pitch,
                         true});
    };
    add_up(s.weights, s.upstream_rows, sums.values, p_.value_pitch);
    add_up(s.score_slopes, s.query_rows, sums.keys, p_.pitch);
  }

  void finish(const Head<T>& head, Range band, const Scratch& s) const {
    for (int64_t i = 0; i < band.size; i += p_.panel) {
      T* const sums = s.query_sums + (i * p_.pitch);
      Head<T>::scale(sums, p_.width * p_.panel, static_cast<T>(p_.scale));
      head.write_panel(query_gradient, {band.begin + i, std::min(p_.panel, band.size - i)},
                       p_.width, sums, s.query_rows);
    }
  }

  Problem<T> p_;
  int parts_, team_;
  int64_t band_, part_bytes_, sums_bytes_;
};

}  // namespace

KernelPtr prepare_gradient(const KernelRequest& request) {
  return visit_float(request.inputs[statistics].dtype(), [&]<class T>() -> KernelPtr {
    return std::make_unique<Gradient<T>>(request);
  });
}

}  // namespace tandem::cpu_backend::attending
