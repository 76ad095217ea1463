#pragma once

/// \file
/// Cross-entropy over logits that are sharded along the vocabulary.

#include <braid/comm/group.h>

namespace braid {

/// `ops::cross_entropy` of logits whose last dimension is sharded over `group`, as `LossParallel` leaves them. Every
/// rank passes all of `targets`, and gets the whole sum. The ranks exchange two numbers for each target, and no logits.
at::Tensor parallel_cross_entropy(const at::Tensor& logits, const at::Tensor& targets, const Group& group);

}  // namespace braid
