#pragma once

#include <braid/nn/layer.h>

#include <gtest/gtest.h>

namespace braid::test {

/// Standard normal values that depend only on `seed`, so ranks that are threads may draw them.
at::Tensor random(at::IntArrayRef shape, uint64_t seed);

/// Gives the module's parameters values that depend only on `seed` and their names.
void randomize(const torch::nn::Module& module, uint64_t seed);

/// Whether the shapes are equal, and `actual` is within `tolerance` times the norm of `expected` from it.
::testing::AssertionResult close(const at::Tensor& actual, const at::Tensor& expected, double tolerance = 1e-5);

/// Expects the parameters of `reference`, which is a plain model in one process, and no others, each with the gradient
/// or the value of its namesake. No gradient matches only no gradient. Collective over the parameters' sharded axes.
void expect_gradients(const Parameters& actual, const Parameters& reference, double tolerance = 1e-5);
void expect_values(const Parameters& actual, const Parameters& reference, double tolerance = 1e-5);

/// The same for a pipeline, whose parameters the ranks of `stages` hold between them. Collective over `stages` too.
void expect_gradients(const Parameters& actual, const Parameters& reference, const Group& stages,
                      double tolerance = 1e-5);
void expect_values(const Parameters& actual, const Parameters& reference, const Group& stages, double tolerance = 1e-5);

/// Takes a step of plain gradient descent on each parameter's box, and frees the gradients.
void descend(const Parameters& parameters, double lr = 0.05);

}  // namespace braid::test
