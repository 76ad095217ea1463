// fuzz_parsers [LIBFUZZER OPTIONS] FOLDER. It seeds the folder with valid inputs.

#include "support/files.h"
#include "tests/fuzz/parsers.h"

#include <cstdint>

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  if (!is_directory(corpus)) return 0;
  for (const std::string& input : braid::test::valid_inputs()) {
    braid::detail::write_file(corpus / ("valid-" + std::to_string(input[0])), input);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  braid::test::parse_anything({reinterpret_cast<const char*>(data), size});
  return 0;
}
