#include "tandem/bench/support/stop_signals.h"

#include <csignal>

namespace tandem::bench {
namespace {

std::atomic<bool> has_signal = false;
std::atomic<int> first_signal = SIGTERM;  // It may have reached only another rank.

// The same Ctrl-C ends the reader of a pipe, so SIGPIPE may come first, but is not the cause.
void ask_to_stop(int caught) {
  if (!has_signal.exchange(true) || first_signal == SIGPIPE) first_signal = caught;
}

bool would_end_process(int number) {
  struct sigaction action{};
  return sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_DFL;
}

}  // namespace

// A terminal that closes sends SIGHUP, and job schedulers warn with the last three. One that
// `nohup` or MPI has taken care of is left to it.
StopOnSignals::StopOnSignals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGXCPU, SIGUSR1, SIGUSR2}) {
    if (number == SIGINT || number == SIGTERM || would_end_process(number))
      before_.emplace_back(number, std::signal(number, ask_to_stop));
  }
}

StopOnSignals::~StopOnSignals() {
  for (const auto& [number, handler] : before_)
    std::signal(number, number == SIGPIPE && has_signal ? SIG_IGN : handler);
}

const std::atomic<bool>& StopOnSignals::is_asked() { return has_signal; }

int StopOnSignals::exit_status() { return 128 + first_signal; }

}  // namespace tandem::bench
