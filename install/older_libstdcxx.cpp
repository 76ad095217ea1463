// Lets what conda's clang builds run with the C++ library of g++ 12. That clang takes the headers of a later g++, which
// refer to two symbols that the older library lacks, so this file defines them.

#include <ios>
#include <string>

// NOLINTBEGIN(readability-identifier-naming,bugprone-std-namespace-modification)
#if _GLIBCXX_RELEASE >= 13

// <iostream> refers to this function only to demand a library that constructs std::cout by itself.
namespace std {
void ios_base_library_init() {}
}  // namespace std
[[gnu::init_priority(101)]] static const std::ios_base::Init kConstructsTheStreams;

template void std::string::_M_replace_cold(char*, size_t, const char*, size_t, size_t);

#endif
// NOLINTEND(readability-identifier-naming,bugprone-std-namespace-modification)
