// The CPU's numbers: each Philox-4x32 block gives two doubles or four floats.

using Word = unsigned long long;

__device__ inline void philox(Word key, Word draw, Word block, unsigned* words) {
  words[0] = block, words[1] = block >> 32, words[2] = draw, words[3] = draw >> 32;
  for (unsigned round = 0; round < 10; ++round) {
    const Word first = 0xd2511f53ULL * words[0];
    const Word second = 0xcd9e8d57ULL * words[2];
    words[0] = (second >> 32) ^ words[1] ^ (key + round * 0x9e3779b9U);
    words[2] = (first >> 32) ^ words[3] ^ ((key >> 32) + round * 0xbb67ae85U);
    words[1] = second, words[3] = first;
  }
}

// A uniform value has only as many `Bits` as T's significand, so that none rounds up to 1.
template <class T, int Bits, bool Normal>
__device__ void random_values(const RandomParams& p) {
  using Real = Wide<T>;
  constexpr int per_block = 16 / sizeof(Real);
  for_each_index((p.count + per_block - 1) / per_block, [&](Int block) {
    unsigned words[4];
    philox(load<Int>(p.state, 0), load<Int>(p.state, 1), block, words);
    Real values[per_block];
    for (int i = 0; i < per_block; ++i) {
      const Word word =
          (static_cast<Word>(words[i]) << 32) | (per_block == 2 ? words[(i + 2) % 4] : 0);
      values[i] = static_cast<Real>(word >> (64 - Bits)) / static_cast<Real>(1ULL << Bits);
    }
    for (int i = 0; Normal && i < per_block; i += 2) {  // Box-Muller
      const Real radius = sqrt(-2 * log(1 - values[i]));
      const Real angle = 2 * static_cast<Real>(3.14159265358979323846) * values[i + 1];
      values[i] = radius * cos(angle);
      values[i + 1] = radius * sin(angle);
    }
    for (int i = 0; i < per_block && block * per_block + i < p.count; ++i)
      store<T>(p.output, block * per_block + i, values[i]);
  });
}
