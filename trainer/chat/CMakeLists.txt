braid_library(chat NO_TORCH SOURCES chat.cpp DEPENDS braid_tokenizer)
