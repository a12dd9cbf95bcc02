// Each command's own flags, with their help and their ranges.
#pragma once

#include "tandem/bench/cli/shared_flags.h"
#include "tandem/bench/commands/classify.h"
#include "tandem/bench/commands/compare.h"
#include "tandem/bench/commands/detect.h"
#include "tandem/bench/commands/diff.h"
#include "tandem/bench/commands/dispatch.h"
#include "tandem/bench/commands/dqn.h"
#include "tandem/bench/commands/export.h"
#include "tandem/bench/commands/fit.h"
#include "tandem/bench/commands/generate.h"
#include "tandem/bench/commands/list.h"
#include "tandem/bench/commands/profile.h"
#include "tandem/bench/commands/report.h"
#include "tandem/bench/commands/run.h"
#include "tandem/bench/suites/eager.h"
#include "tandem/bench/suites/keras.h"
#include "tandem/bench/suites/precision.h"
#include "tandem/bench/suites/yolo.h"

namespace tandem::bench {

void define_run(CLI::App& command, RunOptions& options, Session& session);
void define_profile(CLI::App& command, ProfileOptions& options, Session& session);
void define_dispatch(CLI::App& command, DispatchOptions& options, Session& session);
void define_fit(CLI::App& command, FitCommandOptions& options, Session& session);
void define_dqn(CLI::App& command, DqnOptions& options, Session& session);
void define_list(CLI::App& command, ListOptions& options, Session& session);
void define_export(CLI::App& command, ExportOptions& options, Session& session);
void define_compare(CLI::App& command, CompareOptions& options, Session& session);
void define_report(CLI::App& command, ReportOptions& options, Session& session);
void define_diff(CLI::App& command, DiffOptions& options, Session& session);
void define_classify(CLI::App& command, ClassifyOptions& options, Session& session);
void define_detect(CLI::App& command, DetectOptions& options, Session& session);
void define_generate(CLI::App& command, GenerateCommandOptions& options, Session& session);

void define_eager_suite(CLI::App& command, EagerSuiteOptions& options, Session& session);
void define_precision_suite(CLI::App& command, PrecisionSuiteOptions& options, Session& session);
void define_keras_suite(CLI::App& command, KerasSuiteOptions& options, Session& session);
void define_yolo_suite(CLI::App& command, YoloSuiteOptions& options, Session& session);

/// CLI11 reads brackets in a value as a list's. A mark before a prompt keeps it as it was typed.
void mark_prompts(std::vector<std::string>& words);

/// For `suite keras`, whose original also takes a single dash, short names, and an empty list.
std::string with_usual_spelling(const std::string& word);

}  // namespace tandem::bench
