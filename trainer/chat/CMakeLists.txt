braid_library(chat NO_TORCH
              SOURCES chat.cpp literal.cpp omissions.cpp records.cpp renderer.cpp templates.cpp token_mask.cpp turns.cpp
              DEPENDS braid_jinja braid_tokenizer)
