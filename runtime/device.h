#pragma once

#include <cstdint>

namespace tandem {

enum class DeviceKind : uint8_t { cpu };
inline constexpr int device_kinds = 1;

/// Where a tensor's values live. It picks the kernel slot of each op.
struct Device {
  DeviceKind kind = DeviceKind::cpu;
  uint8_t index = 0;

  friend bool operator==(Device, Device) = default;
};

constexpr Device cpu() { return {}; }

}  // namespace tandem
