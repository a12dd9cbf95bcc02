// From bench's flags and files to detectors.
#pragma once

#include "tandem/bench/workloads/workloads.h"
#include "tandem/models/detection/detector.h"

namespace tandem::bench {

/// The class count with which the model has as many numbers as the Darknet file, if there is one.
std::optional<int64_t> darknet_classes(const zoo::ModelInfo& info, const std::string& path);

/// Empty for plain weights, a Darknet file, or no file.
ModelDescription stored_description(const std::string& weights);

/// As "width,height,width,height,...".
std::string anchors_text(const Anchors& anchors);

/// Those that `--anchors` spells out or calls published, or else those `stored`, if any.
std::optional<Anchors> chosen_anchors(const Flags& flags, const ModelDescription& stored,
                                      size_t levels);

/// With `--weights`, `--image-size` and `--anchors`, in evaluation mode.
Detector make_detector(const zoo::ModelInfo& info, const Flags& flags);

}  // namespace tandem::bench
