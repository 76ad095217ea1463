braid_library(optim SOURCES adamw.cpp clip.cpp matrix_exchange.cpp muon.cpp newton_schulz.cpp offload.cpp optimizer.cpp
                      world_check.cpp
              DEPENDS braid_nn braid_ops)
