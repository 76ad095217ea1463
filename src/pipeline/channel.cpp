// A header is a list of 64-bit words: its own length, the number of messages that its sender has received, the share,
// and for each tensor its dtype and, if it is defined, requires_grad, whether it is on the CPU, the number of
// dimensions and their sizes. It is sent between the hosts, as one block of fixed size and a second if it is longer.
// The tensors' elements follow, as one transfer. Under `StepOptions::static_graph`, only the first step sends headers.
//
// The count of received messages tells the peer which of its sends are over, so it frees them without ever blocking.

#include "pipeline/channel.h"

#include "comm/static_graph.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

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
    words.insert(words.end(), {tensor.requires_grad() ? 1 : 0, tensor.is_cpu() ? 1 : 0, tensor.dim()});
    words.insert(words.end(), tensor.sizes().begin(), tensor.sizes().end());
  }
  words[0] = std::ssize(words);
  words.resize(std::max(words[0], kHeaderBlock));
  const at::Tensor header = at::tensor(words);

  std::vector<Future> sends;
  if (at::Tensor no_result;
      !StaticGraph::recall(fmt::format("the tensors for rank {} of '{}'", peer_, group_.name()), header, no_result)) {
    sends.push_back(group_.send(header.slice(0, 0, kHeaderBlock), peer_));
    if (header.numel() > kHeaderBlock) sends.push_back(group_.send(header.slice(0, kHeaderBlock), peer_));
  }
  Tensors elements;
  for (const at::Tensor& tensor : message.tensors) {
    if (tensor.defined()) elements.push_back(tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous());
  }
  if (!elements.empty()) sends.push_back(group_.send_batch(elements, peer_));
  sending_.push_back(Future::all(std::move(sends)));
  ++sent_;
}

at::Tensor Channel::next_header() {
  at::Tensor header = at::empty({kHeaderBlock}, at::kLong);
  if (StaticGraph::recall(fmt::format("the tensors from rank {} of '{}'", peer_, group_.name()), {}, header))
    return header;
  group_.recv(header, peer_).wait();
  const auto length = header[0].item<int64_t>();
  if (length > kHeaderBlock) group_.recv(header.resize_({length}).slice(0, kHeaderBlock), peer_).wait();
  return header;
}

void Channel::post() {
  const at::Tensor header = next_header();
  const auto* word = header.const_data_ptr<int64_t>();
  const int64_t* const end = word + *word;
  auto& [message, done, acknowledged] = posted_.emplace_back();
  acknowledged = word[1];
  message.share = std::bit_cast<double>(word[2]);
  word += 3;
  Tensors elements;
  while (word < end) {
    at::Tensor& tensor = message.tensors.emplace_back();
    const auto dtype = static_cast<at::ScalarType>(*word++);
    if (dtype == kNoTensor) continue;
    const bool requires_grad = *word++ != 0;
    const at::Device device = *word++ != 0 ? at::kCPU : group_.device();
    const at::IntArrayRef shape(word + 1, *word);
    word = shape.end();
    tensor = at::empty(shape, at::dtype(dtype).device(device)).requires_grad_(requires_grad);
    elements.push_back(tensor.detach());
  }
  if (!elements.empty()) done = group_.recv_batch(elements, peer_);
}

Message Channel::receive() {
  if (posted_.empty()) post();
  Posted posted = std::move(posted_.front());
  posted_.pop_front();
  posted.done.wait();
  ++received_;
  forget_sent(posted.acknowledged);
  return std::move(posted.message);
}

void Channel::forget_sent(int64_t count) {
  for (; sent_ - std::ssize(sending_) < count; sending_.pop_front()) sending_.front().wait();
}

}  // namespace braid::detail
