#include "c_api/status.h"

#include <braid/version.h>

#include <c10/util/Exception.h>

#include <string>

namespace braid::c_api {
namespace {

thread_local std::string last_message;
thread_local const char* last_error = "";

braid_status note_failure(braid_status status, std::string_view function, std::string_view message) noexcept {
  try {
    // The C++ function's message may begin with its own name.
    const std::string own_name = fmt::format("{}: ", function.substr(function.find('_') + 1));
    if (message.starts_with(own_name)) message.remove_prefix(own_name.size());
    last_message = fmt::format("{}: {}", function, message);
    last_error = last_message.c_str();
  } catch (const std::exception&) {
    last_error = "out of memory";
  }
  return status;
}

}  // namespace

braid_status guarded(std::string_view function, c10::function_ref<void()> body) noexcept {
  try {
    body();
    return BRAID_OK;
  } catch (const UsageError& error) {
    return note_failure(BRAID_USAGE_ERROR, function, error.what());
  } catch (const c10::Error& error) {
    return note_failure(BRAID_ERROR, function, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return note_failure(BRAID_ERROR, function, error.what());
  } catch (...) {
    return note_failure(BRAID_ERROR, function, "an exception of an unknown type was thrown");
  }
}

}  // namespace braid::c_api

const char* braid_last_error() { return braid::c_api::last_error; }

const char* braid_version() { return braid::kVersion; }
