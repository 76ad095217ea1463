#pragma once

namespace braid::train {

/// From now on SIGTERM, SIGUSR1 and the first SIGINT only ask this process to stop.
void catch_stop_signals();

bool asked_to_stop();

}  // namespace braid::train
