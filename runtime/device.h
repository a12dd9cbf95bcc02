#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>

#include "tandem/runtime/scoped.h"

namespace tandem {

enum class DeviceKind : uint8_t { cpu, cuda };

inline constexpr int device_kinds = 2;

/// Where a tensor's values live. It picks the kernel slot of each op.
struct Device {
  DeviceKind kind = DeviceKind::cpu;
  uint8_t index = 0;

  constexpr bool is_cpu() const { return kind == DeviceKind::cpu; }

  /// As one attribute word, and back.
  constexpr int64_t word() const { return (256 * static_cast<int64_t>(kind)) + index; }
  static constexpr Device from_word(int64_t word) {
    return {static_cast<DeviceKind>(word / 256), static_cast<uint8_t>(word)};
  }

  friend bool operator==(Device, Device) = default;
};

constexpr Device cpu() { return {}; }

/// Opens an NVIDIA GPU, and loads tandem::cuda if the program did not link it. Throws an Error that
/// says why, if there is no such library, driver or GPU.
Device cuda(int index = 0);

/// "cpu", or "cuda:0".
std::string to_string(Device device);
std::ostream& operator<<(std::ostream& stream, Device device);

/// The maker's, such as "NVIDIA H100".
std::string device_name(Device device);

/// While it lives, this thread's new tensors, and so its new layers' weights, are made on `device`.
/// Files and datasets still load to the CPU. It is part of a trace's key.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);

 private:
  detail::Override<Device> device_;
};

Device default_device();

}  // namespace tandem
