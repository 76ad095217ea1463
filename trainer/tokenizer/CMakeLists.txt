braid_find_library(onig oniguruma.h)

braid_library(tokenizer NO_TORCH
              SOURCES added_tokens.cpp bpe.cpp companions.cpp cuts.cpp decoder.cpp definition.cpp digest.cpp encoder.cpp
                      files.cpp normalizer.cpp pattern.cpp piece.cpp pre_tokenizer.cpp settings.cpp tokenizer.cpp
                      unicode.cpp word_patterns.cpp
              DEPENDS braid_support PRIVATE found::onig ICU::uc)
