# For tests/python/test_jinja.py and test_chats.py.
add_executable(chat_probe probe.cpp)
target_link_libraries(chat_probe PRIVATE braid_chat)
braid_use_pch(chat_probe braid_no_torch_test_pch)
