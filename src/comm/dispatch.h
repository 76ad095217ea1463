#pragma once

#include "comm/connection.h"

namespace braid::detail {

/// Hands a checked request to the transports of its tensors' devices, and keeps the rank's record of it.
Future dispatch(const Connection& connection, Request request);

/// Copies each input to its output, of as many elements, unseen by autograd.
void copy_each(const Tensors& outputs, const Tensors& inputs);

}  // namespace braid::detail
