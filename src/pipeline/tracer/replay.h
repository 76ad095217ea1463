#pragma once

#include "pipeline/tracer/cuts.h"

namespace braid::detail::tracer {

/// Runs the segment's calls, from a tensor for each of its inputs to one for each of its outputs. Throws a UsageError
/// if a tensor turns out to have another shape than in the trace.
Tensors replay(const Trace& trace, const Segment& segment, Tensors inputs);

}  // namespace braid::detail::tracer
