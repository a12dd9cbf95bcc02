#include "tandem/bench/cli/program.h"

#include <fmt/ranges.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <thread>

#include "tandem/bench/cli/command_line.h"
#include "tandem/bench/support/outputs.h"
#include "tandem/bench/support/terminal.h"
#include "tandem/models/recipes/recipe.h"
#include "tandem/runtime/autocast.h"
#include "tandem/runtime/internal/format.h"
#include "tandem/runtime/profiler.h"
#include "tandem/runtime/settings.h"

namespace tandem::bench {
namespace {

int error_output = STDERR_FILENO;

void apply_settings(const Execution& execution) {
  const std::map<std::string, KernelLibrary> libraries{{"automatic", KernelLibrary::automatic},
                                                       {"builtin", KernelLibrary::builtin},
                                                       {"onednn", KernelLibrary::onednn}};
  if (execution.threads != 0) set_num_threads(execution.threads);
  set_tf32(execution.tf32 == "on");
  set_deterministic(execution.deterministic == "on");
  set_winograd(execution.winograd == "on");
  set_dispatch_delay(execution.dispatch_delay);
  set_kernel_library(libraries.at(execution.kernel_library));
  set_warning_handler([](const std::string& message) {
    std::fprintf(stderr, "bench: warning: %s\n", printable_message(message).c_str());
  });
  if (is_emulated(float_dtype(execution.dtype)))
    warn(execution.dtype + " is emulated: values are rounded to it, but the arithmetic is f32");
  std::signal(SIGXFSZ, SIG_IGN);  // A write past a size limit then fails like one to a full disk.
}

// Only the first rank prints, until another fails.
void join_ranks(Session& session) {
  session.communicator = &mpi_world();
  if (session.is_first_rank()) return;
  error_output = dup(STDERR_FILENO);
  if (std::freopen("/dev/null", "w", stdout) == nullptr ||
      std::freopen("/dev/null", "w", stderr) == nullptr)
    throw Error("/dev/null cannot be opened");
}

// `files` outlives it, for the report of a failure.
void carry_out(Session& session, Files& files) {
  const Command command = parse_command_line(session);
  const Execution& execution = session.execution;
  if (command.shares_work && is_mpi_launched()) join_ranks(session);
  files = command.files(session);
  const OutputGuard outputs(session.is_first_rank() ? files : Files());
  const DeviceScope placement(execution.device == "cpu"
                                  ? cpu()
                                  : cuda(execution.device == "cuda"
                                             ? session.own_gpu()
                                             : std::stoi(execution.device.substr(5))));
  apply_settings(execution);
  if (!command.shares_work && is_mpi_launched())
    warn("only `fit` and `suite keras` share work among ranks; each runs this command alone");
  const Autocast precision(execution.autocast());
  command.run(session);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    throw Error("the results could not be written to standard output");
}

// What a file holds may fail far from where it was read.
std::string with_files(std::string message, std::vector<std::string> files) {
  std::erase(files, "");
  if (files.empty() || std::ranges::any_of(files, [&](const std::string& file) {
        return message.find(file) != std::string::npos;
      }))
    return message;
  return fmt::format("{}\n  (this run read {})", message, fmt::join(files, ", "));
}

// mpiexec drops what it has not yet read from a job that aborts.
void wait_until_read(int pipe) {
  int unread = 0;
  for (int tries = 0; tries < 200 && ioctl(pipe, FIONREAD, &unread) == 0 && unread > 0; ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

// Most failures strike every rank. The first then ends the job while the others wait, so that it
// is told once.
int report_failure(const std::string& reason, int status, const Session& session) {
  const std::string message = printable_message(reason);
  if (session.is_first_rank()) {
    dprintf(error_output, "bench: %s\n", message.c_str());
  } else {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    dprintf(error_output, "bench: rank %d: %s\n", session.communicator->rank(), message.c_str());
  }
  if (session.communicator != nullptr) {
    wait_until_read(error_output);
    session.communicator->abort(status);
  }
  return status;
}

}  // namespace

int run_program(int argc, char** argv) {
  reserve_standard_streams();
  Session session;
  Files files;
  try {
    session.arguments.assign(argv + 1, argv + argc);
    carry_out(session, files);
    return 0;
  } catch (const Exit& exit) {
    return exit.status;
  } catch (const UsageError& error) {
    return report_failure(error.what(), 2, session);
  } catch (const RecipeError& error) {
    return report_failure(error.what(), 2, session);
  } catch (const std::bad_alloc&) {
    return report_failure(with_files("out of memory", files.suspects), 1, session);
  } catch (const std::exception& error) {
    return report_failure(with_files(error.what(), files.suspects), 1, session);
  }
}

}  // namespace tandem::bench
