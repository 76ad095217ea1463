#pragma once

// SwiGLU and GeGLU. Both activations are x * sigmoid(u(x)): SiLU has u = x, and since (1 + tanh(v)) / 2 = sigmoid(2v),
// the tanh form of GELU has u = 2 * sqrt(2 / pi) * (x + 0.044715 * x^3). A team takes a row.

#include "kernels/arguments.h"
#include "kernels/cuda/team.h"

namespace braid::ops::cuda {

struct Activation {
  float value;
  float slope;
};

BRAID_DEVICE Activation activate(Gate gate, float x) {
  constexpr float kLinear = 1.5957691216F;
  constexpr float kCubic = kLinear * 0.044715F;
  const bool is_silu = gate == Gate::Silu;
  const float u = is_silu ? x : x * fmaf(x * x, kCubic, kLinear);
  const float slope_of_u = is_silu ? 1 : fmaf(x * x, 3 * kCubic, kLinear);
  const float sigmoid = fast_reciprocal(1 + fast_exp(-u));
  return {x * sigmoid, sigmoid * fmaf(x * (1 - sigmoid), slope_of_u, 1)};
}

/// `output = activation(gate) * up`, where each row of `gate_up` holds `width` gates and then as many `up` values.
struct Gated {
  static constexpr const char* kName = "gated";

  Format format;
  Gate gate;
  int64_t rows;
  int width;
  const void* gate_up;
  void* output;

  Grid grid() const { return format.grid(rows, width); }

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    with_team(format, threads, [&](const auto& team) {
      team.for_each_item(rows, [&](int64_t row) {
        team.for_each(width, [&](int i) {
          const int64_t pair = (2 * row * width) + i;
          const auto product = [&](float x, float up) { return activate(gate, x).value * up; };
          team.store(output, (row * width) + i,
                     map(product, team.load(gate_up, pair), team.load(gate_up, pair + width)));
        });
      });
    });
  }
};

struct GatedBackward {
  static constexpr const char* kName = "gated_backward";

  Format format;
  Gate gate;
  int64_t rows;
  int width;
  const void* grad;
  const void* gate_up;
  void* grad_gate_up;

  Grid grid() const { return format.grid(rows, width); }

  template <typename Threads>
  BRAID_DEVICE void operator()(const Threads& threads) const {
    with_team(format, threads, [&](const auto& team) {
      team.for_each_item(rows, [&](int64_t row) {
        team.for_each(width, [&](int i) {
          const int64_t pair = (2 * row * width) + i;
          const auto gates = team.load(gate_up, pair);
          auto of_gate = team.load(gate_up, pair + width);
          auto of_up = team.load(grad, (row * width) + i);
          BRAID_UNROLL
          for (int j = 0; j < team.kPack; ++j) {
            const Activation activation = activate(gate, gates.at[j]);
            of_gate.at[j] *= of_up.at[j] * activation.slope;
            of_up.at[j] *= activation.value;
          }
          team.store(grad_gate_up, pair, of_gate);
          team.store(grad_gate_up, pair + width, of_up);
        });
      });
    });
  }
};

}  // namespace braid::ops::cuda
