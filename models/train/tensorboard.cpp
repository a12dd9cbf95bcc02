// An event file is a list of TFRecords, each an Event message. The few fields that scalars need are
// encoded here, so that training does not depend on protobuf.
#include <unistd.h>

#include <bit>
#include <chrono>

#include "tandem/models/train/logs.h"
#include "tandem/runtime/internal/format.h"

namespace tandem {
namespace {

template <class T>
std::string bytes_of(T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
  return {bytes.begin(), bytes.end()};
}

std::string masked_crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82f63b78U);
  }
  return bytes_of(std::rotr(~crc, 15) + 0xa282ead8U);
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string field(uint64_t number, int64_t value) { return varint(8 * number) + varint(value); }
std::string field(uint64_t number, double value) {
  return varint((8 * number) + 1) + bytes_of(value);
}
std::string field(uint64_t number, const std::string& value) {
  return varint((8 * number) + 2) + varint(value.size()) + value;
}
std::string field(uint64_t number, float value) {
  return varint((8 * number) + 5) + bytes_of(value);
}

double wall_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// TensorBoard reads a folder's files in the order of their names.
TensorBoardWriter::TensorBoardWriter(const std::filesystem::path& folder)
    : ScalarWriter(folder / fmt::format("events.out.tfevents.{:.6f}.{}", wall_time(), getpid())) {
  write_event(0, field(3, "brain.Event:2"));
}

void TensorBoardWriter::scalar(const std::string& name, double value, int64_t step) {
  write_event(step, field(5, field(1, field(1, name) + field(2, static_cast<float>(value)))));
}

void TensorBoardWriter::restart_at(int64_t step) {
  constexpr int64_t session_started = 1;
  write_event(step, field(7, field(1, session_started)));
}

void TensorBoardWriter::write_event(int64_t step, const std::string& content) {
  const std::string event = field(1, wall_time()) + (step != 0 ? field(2, step) : "") + content;
  const std::string length = bytes_of(uint64_t{event.size()});
  append(length + masked_crc32c(length) + event + masked_crc32c(event));
}

}  // namespace tandem
