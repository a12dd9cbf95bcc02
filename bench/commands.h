#pragma once

#include "tandem/bench/flags.h"

namespace tandem::bench {

void tour(const Flags& flags);
void list(const Flags& flags);
void run(const Flags& flags);
void profile_command(const Flags& flags);
void dispatch_command(const Flags& flags);
void classify(const Flags& flags);
void detect(const Flags& flags);
void yolo_suite(const Flags& flags);
void fit_command(const Flags& given);
void dqn(const Flags& flags);
void eager_suite(const Flags& given);
void keras_suite(const Flags& given);
void precision_suite(const Flags& flags);
void export_command(const Flags& given);
void compare_command(const Flags& flags);
void report(const Flags& flags);
void diff(const Flags& flags);

}  // namespace tandem::bench
