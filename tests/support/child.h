#pragma once

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <tuple>

inline bool is_sanitized() { return dlsym(RTLD_DEFAULT, "__asan_init") != nullptr; }

/// Runs `check` in a forked child, which ends as a program does, so that destructors run. A hang is
/// a failure.
inline bool holds_in_child(const std::function<bool()>& check) {
  std::ignore = std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    // It ends before the leak check, to which what the parent's other threads held is lost.
    if (is_sanitized()) on_exit([](int status, void*) { _exit(status); }, nullptr);
    std::exit(check() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}
