#pragma once

// Every rank of a pipeline may hold the whole model, but trains only its own stages. Its copies of the other stages'
// parameters are then out of date, so they are hidden: reading one throws, in `torch::save`, `clone` and forward alike.

#include <braid/nn/parameter.h>

namespace braid::detail {

/// Frees this rank's copy of a parameter that only other ranks train, and makes every read of it throw.
void hide(const Parameter& parameter);

/// Gives a hidden parameter memory again, which the caller fills. Does nothing to any other parameter.
void reveal(const Parameter& parameter);

/// How many parameters this thread has revealed.
uint64_t reveal_count();

/// Whether a parameter or a buffer belongs to other ranks' stages of a pipeline, and to none of this rank's.
bool is_remote(const at::Tensor& tensor);

/// The error for a use of a hidden parameter.
std::string hidden_message(const Parameter& parameter);

/// Throws the error again as a UsageError, if LibTorch has thrown it for a read of a hidden parameter.
void rethrow_if_hidden(const c10::Error& error);

}  // namespace braid::detail
