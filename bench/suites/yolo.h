// `bench suite yolo`: yolov3-tf2's experiment, with inference at three sizes, and an epoch of the
// tiny model in four ways.
#pragma once

#include "tandem/bench/suites/suite.h"

namespace tandem::bench {

struct YoloSuiteOptions {
  SuiteSizes sizes;
  SuiteChoice choice;
  std::string data = "synthetic";
  std::optional<int64_t> samples;
};

void yolo_suite(const YoloSuiteOptions& options, const Session& session);

}  // namespace tandem::bench
