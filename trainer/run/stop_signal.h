#pragma once

namespace braid::train {

/// From now on, the signals that would end this process only ask it to stop (see `detail::stop_signals`). Only a second
/// Ctrl-C ends it at once.
void catch_stop_signals();

bool asked_to_stop();

}  // namespace braid::train
