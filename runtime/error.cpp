#include "tandem/runtime/error.h"

#include <mutex>
#include <utility>

namespace tandem {
namespace {

std::mutex handler_mutex;
WarningHandler current_handler;

}  // namespace

WarningHandler set_warning_handler(WarningHandler handler) {
  const std::scoped_lock lock(handler_mutex);
  return std::exchange(current_handler, std::move(handler));
}

void warn(const std::string& message) {
  std::unique_lock lock(handler_mutex);
  const WarningHandler handler = current_handler;
  lock.unlock();
  if (handler) handler(message);
}

}  // namespace tandem
