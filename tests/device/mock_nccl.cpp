#include "tests/device/mock_nccl.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <map>
#include <thread>

namespace braid::test {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

struct Finished : c10d::Work {
  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
};

class MockNccl : public c10d::Backend {
 public:
  MockNccl(const detail::Roster& roster, std::string key)
      : Backend(roster.rank, roster.size()), session_(roster.session), key_(std::move(key)) {}

  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return sum_into(tensors[0], options.reduceOp, Tensors(size_, tensors[0]));
  }

  Work _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& options) override {
    return sum_into(output, options.reduceOp, input.chunk(size_));
  }

  Work _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& /*options*/) override {
    return trade(output.chunk(size_), Tensors(size_, input));
  }

  Work alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                     std::vector<int64_t>& input_sizes, const c10d::AllToAllOptions& /*options*/) override {
    return trade(output.split_with_sizes(output_sizes), input.split_with_sizes(input_sizes));
  }

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    Tensors outputs(size_, at::empty_like(tensors[0]));
    outputs[options.rootRank] = tensors[0];
    return trade(outputs, Tensors(size_, tensors[0]));
  }

  Work send(Tensors& tensors, int peer, int /*tag*/) override {
    meet(peer);
    put(tensors[0], peer);
    return c10::make_intrusive<Finished>();
  }

  Work recv(Tensors& tensors, int peer, int /*tag*/) override {
    meet(peer);
    take(tensors[0], peer);
    return c10::make_intrusive<Finished>();
  }

 private:
  void meet(int peer) {
    if (sent_[peer] > 0) return;
    put(at::zeros({1}), peer);
    take(at::zeros({1}), peer);
  }

  Work sum_into(const at::Tensor& output, const c10d::ReduceOp& op, const Tensors& inputs) {
    TORCH_CHECK(op == c10d::ReduceOp::SUM, "the mock of NCCL only sums");
    const at::Tensor terms = at::empty({size_, output.numel()}, output.scalar_type());
    Work work = trade(terms.unbind(), inputs);
    output.copy_(terms.sum(0));
    return work;
  }

  Work trade(const Tensors& outputs, const Tensors& inputs) {
    for (int peer = 0; peer < size_; ++peer) put(inputs[peer], peer);
    for (int peer = 0; peer < size_; ++peer) take(outputs[peer], peer);
    return c10::make_intrusive<Finished>();
  }

  void put(const at::Tensor& tensor, int peer) {
    const at::Tensor here = tensor.cpu();
    const auto* bytes = static_cast<const uint8_t*>(here.const_data_ptr());
    session_->store->set(fmt::format("{}/{}>{}#{}", key_, rank_, peer, sent_[peer]++),
                         std::vector(bytes, bytes + here.nbytes()));
  }

  /// A size that differs goes unnoticed, as it does in NCCL.
  void take(const at::Tensor& tensor, int peer) {
    const std::string key = fmt::format("{}/{}>{}#{}", key_, peer, rank_, taken_[peer]++);
    for (const auto deadline = session_->deadline(); !session_->store->check({key});) {
      session_->throw_if_aborted();
      if (detail::RunningClock::now() > deadline) session_->time_out(key);
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    std::vector<uint8_t> bytes = session_->store->get(key);
    bytes.resize(tensor.nbytes());
    tensor.copy_(at::from_blob(bytes.data(), tensor.sizes(), tensor.scalar_type()));
  }

  std::shared_ptr<detail::Session> session_;
  std::string key_;
  std::map<int, int> sent_;
  std::map<int, int> taken_;
};

}  // namespace

void use_mock_nccl(detail::Session& session) {
  for (int rank = 0; rank < session.size; ++rank) session.gpus.push_back(std::to_string(rank));
  session.stand_in_for_nccl = [](const detail::Roster& roster, const std::string& key) {
    return c10::make_intrusive<MockNccl>(roster, key);
  };
}

}  // namespace braid::test
