#include "tandem/runtime/error.h"

#include <utility>

#include "tandem/runtime/internal/threads.h"

namespace tandem {
namespace {

WarningHandler current_handler;

}  // namespace

WarningHandler set_warning_handler(WarningHandler handler) {
  const std::scoped_lock lock(detail::mutex_across_forks<WarningHandler>());
  return std::exchange(current_handler, std::move(handler));
}

void warn(const std::string& message) {
  std::unique_lock lock(detail::mutex_across_forks<WarningHandler>());
  const WarningHandler handler = current_handler;
  lock.unlock();
  if (handler) handler(message);
}

}  // namespace tandem
