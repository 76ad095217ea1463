#pragma once

// Small decoders with experts.

#include <braid/models/router.h>
#include <braid/models/routing_log.h>

#include "tests/models/fixture.h"

namespace braid::test {

/// Five experts, of which each token takes two by a softmax, with jitter.
inline const DecoderConfig kOddMixture{
    .vocab_size = 67,
    .dim = 22,
    .layers = 2,
    .heads = 2,
    .head_dim = 6,
    .experts =
        ExpertsConfig{.routing = {.experts = 5, .active = 2, .balance_loss = 0.3, .jitter = 0.1}, .ffn_dim = 13}};

/// A dense block, and then two with DeepSeek's router and a shared expert.
inline const DecoderConfig kOddSharedMixture{.vocab_size = 67,
                                             .dim = 22,
                                             .layers = 3,
                                             .heads = 2,
                                             .head_dim = 6,
                                             .ffn_dim = 35,
                                             .residual_dropout = 0.1,
                                             .experts = ExpertsConfig{.routing = {.experts = 12,
                                                                                  .active = 3,
                                                                                  .scores = Routing::Scores::Sigmoid,
                                                                                  .scale = 2.5,
                                                                                  .groups = 4,
                                                                                  .active_groups = 2,
                                                                                  .has_bias = true,
                                                                                  .balance_loss = 0.2},
                                                                      .ffn_dim = 7,
                                                                      .shared_ffn_dim = 11,
                                                                      .routed_blocks = {false, true, true}}};

inline const std::vector<DecoderConfig> kOddMixtures = {kOddMixture, kOddSharedMixture};

}  // namespace braid::test
