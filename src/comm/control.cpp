#include <braid/comm/control.h>
#include <braid/error.h>

#include <ATen/ATen.h>

#include <cstring>

namespace braid {
namespace {

/// The first character of the message in which a rank shares its error.
enum class ErrorType : char { Damaged = 'D', Usage = 'U', Other = 'E' };

at::Tensor tensor_of_text(std::string_view text) {
  at::Tensor bytes = at::empty({std::ssize(text)}, at::kByte);
  text.copy(static_cast<char*>(bytes.data_ptr()), text.size());
  return bytes;
}

std::string_view text_of_tensor(const at::Tensor& bytes) {
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

/// Collective. A row for each of `texts`, which can hold any rank's `longest` text after its length.
at::Tensor rows_for_texts(const Group& group, int64_t texts, int64_t longest) {
  const at::Tensor most = at::tensor(longest);
  group.all_reduce(most, Reduce::Max).wait();
  return at::zeros({texts, int64_t{sizeof longest} + most.item<int64_t>()}, at::kByte);
}

void write_row(const at::Tensor& rows, int64_t row, std::string_view text) {
  char* const start = static_cast<char*>(rows.data_ptr()) + (row * rows.size(1));
  const int64_t length = std::ssize(text);
  std::memcpy(start, &length, sizeof length);
  text.copy(start + sizeof length, length);
}

std::string read_row(const at::Tensor& rows, int64_t row) {
  const char* const start = static_cast<const char*>(rows.const_data_ptr()) + (row * rows.size(1));
  int64_t length = 0;
  std::memcpy(&length, start, sizeof length);
  return {start + sizeof length, static_cast<size_t>(length)};
}

/// The error that `work` throws, after its `ErrorType`. Empty if `work` returns.
std::string error_of(c10::function_ref<void()> work) {
  const auto typed = [](ErrorType type, const char* message) { return static_cast<char>(type) + std::string(message); };
  try {
    work();
    return "";
  } catch (const DamagedCheckpoint& error) {
    return typed(ErrorType::Damaged, error.what());
  } catch (const UsageError& error) {
    return typed(ErrorType::Usage, error.what());
  } catch (const std::exception& error) {
    return typed(ErrorType::Other, error.what());
  }
}

}  // namespace

// Rank 0's own text, which is often the longest, does not travel. Sends could meet receives that the program has
// already posted, so the texts travel in a gather or a scatter.
std::vector<std::string> gather_text(const Group& group, const std::string& text) {
  const bool gathers = group.rank() == 0;
  const at::Tensor own = rows_for_texts(group, 1, gathers ? 0 : std::ssize(text));
  if (!gathers) write_row(own, 0, text);
  const at::Tensor all = at::empty({gathers ? group.size() : 0, own.size(1)}, at::kByte);
  group.gather(all, own, 0).wait();
  if (!gathers) return {};
  std::vector<std::string> texts = {text};
  for (int rank = 1; rank < group.size(); ++rank) texts.push_back(read_row(all, rank));
  return texts;
}

std::string scatter_text(const Group& group, const std::vector<std::string>& texts) {
  const bool scatters = group.rank() == 0;
  if (scatters && std::ssize(texts) != group.size()) {
    throw UsageError("scatter_text: rank 0 has {} texts, but needs one for each of the {} ranks of group '{}'",
                     texts.size(), group.size(), group.name());
  }
  const int rows = scatters ? group.size() : 0;
  int64_t longest = 0;
  for (int rank = 1; rank < rows; ++rank) longest = std::max(longest, std::ssize(texts[rank]));
  const at::Tensor all = rows_for_texts(group, rows, longest);
  for (int rank = 1; rank < rows; ++rank) write_row(all, rank, texts[rank]);
  const at::Tensor own = at::empty({1, all.size(1)}, at::kByte);
  group.scatter(own, all, 0).wait();
  return scatters ? texts.front() : read_row(own, 0);
}

std::string broadcast_text(const Group& group, const std::string& text, int root) {
  const at::Tensor length = at::tensor(int64_t{std::ssize(text)});
  group.broadcast(length, root).wait();
  const at::Tensor bytes = group.rank() == root ? tensor_of_text(text) : at::empty({length.item<int64_t>()}, at::kByte);
  if (bytes.numel() > 0) group.broadcast(bytes, root).wait();
  return std::string(text_of_tensor(bytes));
}

void run_on_all_ranks(const Group& group, c10::function_ref<void()> work) {
  const std::string own = error_of(work);
  const at::Tensor first_failed = at::tensor(int32_t{own.empty() ? group.size() : group.rank()});
  group.all_reduce(first_failed, Reduce::Min).wait();
  if (first_failed.item<int32_t>() == group.size()) return;

  const std::string error = broadcast_text(group, own, first_failed.item<int32_t>());
  const auto type = static_cast<ErrorType>(error.front());
  if (type == ErrorType::Damaged) throw DamagedCheckpoint("{}", error.substr(1));
  if (type == ErrorType::Usage) throw UsageError("{}", error.substr(1));
  throw Error("{}", error.substr(1));
}

void run_on_rank_zero(const Group& group, c10::function_ref<void()> work) {
  run_on_all_ranks(group, [&] {
    if (group.rank() == 0) work();
  });
}

std::string text_from_rank_zero(const Group& group, c10::function_ref<std::string()> work) {
  std::string text;
  run_on_rank_zero(group, [&] { text = work(); });
  return broadcast_text(group, text);
}

}  // namespace braid
