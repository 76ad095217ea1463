#pragma once

#include <braid/nn/layer.h>

#include "pipeline/tracer/probe.h"
#include "pipeline/tracer/trace.h"

#include <vector>

namespace braid::detail::tracer {

/// Runs the model's `forward` on stand-ins for `inputs`, in this thread's modes. Reads no parameter and no buffer.
/// Throws a UsageError for what a replay would get wrong.
Trace record(const Layer::Body& model, const std::vector<Form>& inputs, Probe& probe);

/// Adds a marker to the trace that this thread is recording, if there is one.
void mark_split();

}  // namespace braid::detail::tracer
