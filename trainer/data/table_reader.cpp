#include "data/table_reader.h"

#include "chat/chat.h"
#include "data/formats.h"
#include "data/tables/module.h"

#include <dlfcn.h>

#include <algorithm>

namespace braid::data {
namespace {

// Empty without Arrow. The path is relative to the program's folder, in the build tree as in an installation.
constexpr std::string_view kTablesModule = BRAID_TABLES_MODULE;

decltype(&braid_read_table) load_tables_module(const Input& input) {
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe");
  const std::filesystem::path module = (program.parent_path() / kTablesModule).lexically_normal();
  void* const library = dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library != nullptr ? dlsym(library, "braid_read_table") : nullptr;
  if (entry != nullptr) return reinterpret_cast<decltype(&braid_read_table)>(entry);
  throw UsageError(
      "reading '{}' takes Apache Arrow, but braid cannot load its module for that: {}. Keep lib/ beside bin/ when you "
      "copy braid, or convert the file to JSON Lines",
      input.path.string(), dlerror());
}

}  // namespace

bool reads_tables() { return !kTablesModule.empty(); }

void read_table(const Input& input, const JsonFields& fields, const TakeRows& take, std::vector<std::string>& notices) {
  static const auto read = load_tables_module(input);
  TableRequest request{
      .input = input,
      .wanted = {fields.text, fields.prompt, fields.completion},
      .sufficient = {{fields.text},
                     {fields.prompt, fields.completion},
                     {"messages"},
                     {"conversations"},
                     {"instruction", "output"}},
      .start_of_text = [&](size_t size) { return start_of_text(input.path, size); },
      .read_text = [&](const Cutting& cutting) { read_in_pieces(input.path, kBytesOfRows, Rules::Current, cutting); },
      .take = take,
      .notices = notices};
  request.wanted.insert(request.wanted.end(), chat::kFields.begin(), chat::kFields.end());
  // A column without a name is no part of a table, and its rows need not have a cell for it.
  std::erase(request.wanted, "");
  std::erase_if(request.sufficient, [](const auto& names) { return std::ranges::count(names, "") > 0; });
  read(request);
}

}  // namespace braid::data
