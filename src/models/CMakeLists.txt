braid_library(models SOURCES attention.cpp experts.cpp
                             block.cpp branch.cpp context_plan.cpp costs.cpp decoder.cpp decoder_config.cpp
                             decoder_plan.cpp decoding.cpp embeddings.cpp head.cpp latent_attention.cpp mlp.cpp norm.cpp projection.cpp
                             rope.cpp self_attention.cpp
                             routed_mlp.cpp router.cpp router_tokens.cpp experts_style.cpp routing_log.cpp
              DEPENDS braid_context_parallel braid_expert_parallel braid_tensor_parallel)
