braid_find_library(pcre2-8 pcre2.h)
braid_find_library(utf8proc utf8proc.h)

braid_library(tokenizer NO_TORCH
              SOURCES added_tokens.cpp bpe.cpp companions.cpp definition.cpp digest.cpp files.cpp splitter.cpp
                      tokenizer.cpp unicode.cpp
              DEPENDS braid_support PRIVATE found::pcre2-8 found::utf8proc)
