#pragma once

// Stands in for a language's binding of LibTorch, which hands C a `torch::Tensor*` for each tensor. The tensors live
// until the process ends.

#include <braid/c_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/// A random matrix, or with `columns` 0 a vector.
braid_tensor* binding_random(int seed, int64_t rows, int64_t columns, int requires_grad);
braid_tensor* binding_rows(const braid_tensor* tensor, int64_t first, int64_t count);
braid_tensor* binding_gradient(const braid_tensor* tensor);
void binding_zero_gradient(const braid_tensor* tensor);

/// Runs backward on `scale` times the mean loss of a model of two layers, whose three `parameters` are a weight, a bias
/// and a weight. Adds the mean input to `buffer`.
void binding_step(braid_tensor* const* parameters, const braid_tensor* buffer, const braid_tensor* inputs,
                  double scale);

/// The largest difference between two elements.
double binding_difference(const braid_tensor* first, const braid_tensor* second);

#ifdef __cplusplus
}
#endif
