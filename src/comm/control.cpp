#include <braid/comm/control.h>
#include <braid/error.h>

#include <ATen/ATen.h>

#include <numeric>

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

/// The splits of an all-to-all that exchanges `rows` rows with rank 0, and none with any other rank.
std::vector<int64_t> splits_for_rank_zero(const Group& group, int64_t rows) {
  std::vector<int64_t> splits(group.size());
  splits[0] = rows;
  return splits;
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

// Gathering and scattering are all-to-alls. Sends could meet receives that the program has already posted.
std::vector<std::string> gather_text(const Group& group, const std::string& text) {
  const int64_t each = group.rank() == 0 ? 1 : 0;
  const at::Tensor lengths = at::empty({each * group.size()}, at::kLong);
  group
      .all_to_all(lengths, at::tensor(int64_t{std::ssize(text)}), std::vector(group.size(), each),
                  splits_for_rank_zero(group, 1))
      .wait();
  std::vector<int64_t> splits(group.size());
  std::copy_n(lengths.const_data_ptr<int64_t>(), lengths.numel(), splits.begin());

  const at::Tensor all = at::empty({std::reduce(splits.begin(), splits.end())}, at::kByte);
  group.all_to_all(all, tensor_of_text(text), splits, splits_for_rank_zero(group, std::ssize(text))).wait();
  if (group.rank() != 0) return {};
  std::vector<std::string> texts;
  for (const at::Tensor& part : all.split_with_sizes(splits)) texts.emplace_back(text_of_tensor(part));
  return texts;
}

std::string scatter_text(const Group& group, const std::vector<std::string>& texts) {
  const int64_t each = group.rank() == 0 ? 1 : 0;
  if (group.rank() == 0 && std::ssize(texts) != group.size()) {
    throw UsageError("scatter_text: rank 0 has {} texts, but needs one for each of the {} ranks of group '{}'",
                     texts.size(), group.size(), group.name());
  }
  std::vector<int64_t> splits(group.size());
  std::string all;
  for (int rank = 0; rank < each * group.size(); ++rank) {
    splits[rank] = std::ssize(texts[rank]);
    all += texts[rank];
  }
  const at::Tensor length = at::empty({1}, at::kLong);
  group
      .all_to_all(length, at::tensor(splits).narrow(0, 0, each * group.size()), splits_for_rank_zero(group, 1),
                  std::vector(group.size(), each))
      .wait();

  const at::Tensor own = at::empty({length.item<int64_t>()}, at::kByte);
  group.all_to_all(own, tensor_of_text(all), splits_for_rank_zero(group, own.numel()), splits).wait();
  return std::string(text_of_tensor(own));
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
