#pragma once

#include <ATen/core/Tensor.h>

namespace braid::ops::detail {

/// Throws a UsageError unless the three fit together as the query, the key and the value of `attention`.
void check_attention_shapes(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value);

}  // namespace braid::ops::detail
