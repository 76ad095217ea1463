// A header is a list of 64-bit words: its own length, the number of messages that its sender has received, the share,
// and for each tensor its dtype and, if it is defined, requires_grad, the number of dimensions and their sizes. It is
// sent as one block of fixed size, and a second if it is longer. The tensors' elements follow.
//
// The count of received messages tells the peer which of its sends are over, so it frees them without ever blocking.

#include <braid/pipeline/channel.h>

#include <ATen/ATen.h>

#include <bit>

namespace braid::detail {
namespace {

constexpr int64_t kHeaderBlock = 64;
constexpr auto kNoTensor = at::ScalarType::Undefined;

}  // namespace

void Channel::send(const Message& message) {
  std::vector<int64_t> words = {0, received_, std::bit_cast<int64_t>(message.share)};
  for (const at::Tensor& tensor : message.tensors) {
    words.push_back(static_cast<int64_t>(tensor.defined() ? tensor.scalar_type() : kNoTensor));
    if (!tensor.defined()) continue;
    words.insert(words.end(), {tensor.requires_grad() ? 1 : 0, tensor.dim()});
    words.insert(words.end(), tensor.sizes().begin(), tensor.sizes().end());
  }
  words[0] = std::ssize(words);
  words.resize(std::max(words[0], kHeaderBlock));
  const at::Tensor header = at::tensor(words);

  Tensors parts = {header.slice(0, 0, kHeaderBlock), header.slice(0, kHeaderBlock)};
  for (const at::Tensor& tensor : message.tensors) {
    if (tensor.defined()) parts.push_back(tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous());
  }
  std::vector<Future> sends;
  for (const at::Tensor& part : parts) {
    if (part.numel() > 0) sends.push_back(group_.send(part, peer_));
  }
  sending_.push_back(Future::all(std::move(sends)));
  ++sent_;
}

Message Channel::receive() {
  const auto fill = [this](const at::Tensor& part) { return part.numel() > 0 ? group_.recv(part, peer_) : Future(); };
  const at::Tensor header = at::empty({kHeaderBlock}, at::kLong);
  fill(header).wait();
  const auto length = header[0].item<int64_t>();
  fill(header.resize_({std::max(length, kHeaderBlock)}).slice(0, kHeaderBlock)).wait();

  const auto* word = header.const_data_ptr<int64_t>();
  const int64_t* const end = word++ + length;
  forget_sent(*word++);
  Message message{.share = std::bit_cast<double>(*word++)};
  std::vector<Future> receives;
  while (word < end) {
    at::Tensor& tensor = message.tensors.emplace_back();
    const auto dtype = static_cast<at::ScalarType>(*word++);
    if (dtype == kNoTensor) continue;
    const bool requires_grad = *word++ != 0;
    const at::IntArrayRef shape(word + 1, *word);
    word = shape.end();
    tensor = at::empty(shape, dtype).requires_grad_(requires_grad);
    receives.push_back(fill(tensor.detach()));
  }
  Future::all(std::move(receives)).wait();
  ++received_;
  return message;
}

void Channel::forget_sent(int64_t count) {
  for (; sent_ - std::ssize(sending_) < count; sending_.pop_front()) sending_.front().wait();
}

}  // namespace braid::detail
