#pragma once

#include "tandem/tests/support/checks.h"

/// The bytes of an IDX file.
inline std::string idx_bytes(const Tensor& array) {
  std::string bytes{0, 0, 8, static_cast<char>(array.rank())};
  for (const int64_t size : array.shape()) {
    for (const int shift : {24, 16, 8, 0}) bytes += static_cast<char>(size >> shift);
  }
  for (const uint8_t value : array.to_vector<uint8_t>()) bytes += static_cast<char>(value);
  return bytes;
}
