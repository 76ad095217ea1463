#pragma once

// Model FLOPs utilisation (MFU): the FLOPs that the model's mathematics needs in a second of training, as a share of
// the devices' peak. Recomputation does not count, and attention counts only the keys that a query sees.

#include "job/job.h"

#include <optional>

namespace braid::train {

/// The FLOPs of one token's matrix products and attention, in forward and backward.
double flops_per_token(const Job& job);

/// The FLOP/s of all of the job's devices together. Nothing if metrics.peak_tflops is not set, and braid does not know
/// each of the devices.
std::optional<double> peak_flops(const Config& config);

}  // namespace braid::train
