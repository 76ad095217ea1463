#include "support/paths.h"

#include <braid/error.h>

#include "support/place.h"

#include <pwd.h>
#include <unistd.h>

namespace braid::detail {

std::filesystem::path expand_home(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1);
  if (const std::string home = variable("HOME"); user.empty() && !home.empty()) return home + path.substr(end);
  const passwd* account = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
  if (account != nullptr) return account->pw_dir + path.substr(end);
  if (std::error_code absent; std::filesystem::exists(path.substr(0, end), absent)) return path;
  throw UsageError(
      "'{0}' begins with the home folder of a user who does not exist; for a file or a folder of that name, write "
      "'./{0}'",
      path);
}

}  // namespace braid::detail
