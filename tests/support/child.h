#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <tuple>

/// Runs `check` in a forked child, which ends as a program does, so that destructors run. A hang is
/// a failure.
inline bool holds_in_child(const std::function<bool()>& check) {
  std::ignore = std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    std::exit(check() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}
