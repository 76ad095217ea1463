// The mock of c10d's NCCL backend, and the rest of what the library's source for CUDA defines.
//
// As in c10d, a backend has a communicator for its collectives and one for each peer of its transfers. Each has a
// stream, which waits for the caller's before every operation, and is made by the first, which blocks the host until
// the other members have come.

#include "comm/nccl/backend.h"
#include "support/place.h"
#include "tests/mock/device.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <atomic>
#include <numeric>

namespace braid {
namespace mock {
namespace {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

std::atomic<bool> cuda_started = false;

class Work : public c10d::Work {
 public:
  Work(int gpu, const Clock& done) : device_(kDevice, static_cast<at::DeviceIndex>(gpu)), done_(done) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (takes_effect("a stream waits for NCCL's work")) Machine::get().make_wait(stream_on(device_), done_);
    return true;
  }

 private:
  at::Device device_;
  Clock done_;
};

/// A member's part in an operation: what it gives to each member, and where it takes what each gives.
struct Part {
  Tensors outputs;
  Tensors inputs;
  /// If set, the member has one output, for the reduction of what the members give it.
  std::optional<c10d::ReduceOp::RedOpType> reduce = {};
};

/// The parts of all members, in the order of their ranks.
struct Trade {
  void operator()() const {
    const PlainCpuScope plain;
    // Outputs may be inputs too, so all is read before anything is written.
    std::vector<Tensors> given(parts.size());
    for (size_t to = 0; to < parts.size(); ++to) {
      for (const Part& from : parts)
        given[to].push_back(from.inputs[to].defined() ? from.inputs[to].clone() : at::Tensor());
    }
    for (size_t to = 0; to < parts.size(); ++to)
      parts[to].reduce ? reduce(parts[to], given[to]) : copy(parts[to], given[to]);
  }

  static void reduce(const Part& part, const Tensors& terms) {
    const at::Tensor all = at::stack(terms);
    part.outputs[0].copy_(part.reduce == c10d::ReduceOp::SUM   ? all.sum(0)
                          : part.reduce == c10d::ReduceOp::MAX ? all.amax(0)
                                                               : all.amin(0));
  }

  /// An all-to-all whose sizes differ goes unnoticed.
  static void copy(const Part& part, const Tensors& given) {
    for (size_t from = 0; from < given.size(); ++from) {
      const at::Tensor& output = part.outputs[from];
      if (output.defined() && output.numel() == given[from].numel()) output.copy_(given[from]);
    }
  }

  std::vector<Part> parts;
};

class Nccl : public c10d::Backend {
 public:
  Nccl(const detail::Roster& roster, std::string key)
      : Backend(roster.rank, roster.size()), gpus_(roster.world_ranks), key_(std::move(key)) {}

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return launch("all_reduce", tensors[0].nbytes(), {tensors, Tensors(size_, tensors[0]), options.reduceOp.op_});
  }

  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    Part part{Tensors(size_), Tensors(size_)};
    part.inputs[options.rootRank] = tensors[0];
    if (options.rootRank == rank_) part = {tensors, part.inputs, options.reduceOp.op_};
    return launch("reduce", tensors[0].nbytes(), part);
  }

  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    return launch("reduce_scatter", input.nbytes(), {{output}, input.chunk(size_), options.reduceOp.op_});
  }

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input,
                              const c10d::AllgatherOptions& /*options*/) override {
    return launch("all_gather", output.nbytes(), {output.chunk(size_), Tensors(size_, input)});
  }

  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                            std::vector<int64_t>& input_sizes, const c10d::AllToAllOptions& /*options*/) override {
    return launch("all_to_all", 0, {output.split_with_sizes(output_sizes), input.split_with_sizes(input_sizes)});
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const bool is_root = options.rootRank == rank_;
    Part part{Tensors(size_), Tensors(size_, is_root ? tensors[0] : at::Tensor())};
    if (!is_root) part.outputs[options.rootRank] = tensors[0];
    return launch("broadcast", tensors[0].nbytes(), part);
  }

  WorkPointer send(Tensors& tensors, int peer, int /*tag*/) override {
    Part part{Tensors(2), Tensors(2)};
    part.inputs[peer < rank_ ? 0 : 1] = tensors[0];
    return launch("send", tensors[0].nbytes(), part, peer);
  }

  WorkPointer recv(Tensors& tensors, int peer, int /*tag*/) override {
    Part part{Tensors(2), Tensors(2)};
    part.outputs[peer < rank_ ? 0 : 1] = tensors[0];
    return launch("recv", tensors[0].nbytes(), part, peer);
  }

  c10d::ErrorType getError() override {
    return Machine::get().options().network == mock::Options::Network::Fails ? c10d::ErrorType::COMM_ERROR
                                                                             : c10d::ErrorType::SUCCESS;
  }

  void abort() override { Machine::get().abort(*aborted_); }

  void shutdown() override {
    for (const auto& [peer, communicator] : communicators_) {
      if (!Machine::get().is_done(gpus_[rank_], communicator.last))
        Machine::get().add_fault("a communicator is shut down with a kernel in flight, which may never end");
    }
  }

 private:
  static constexpr int kAll = -1;

  struct Communicator {
    std::string name;
    std::vector<int> gpus;
    StreamId stream;
    int operations = 0;
    Clock last{};
  };

  Communicator& communicator_for(int peer) {
    if (const auto found = communicators_.find(peer); found != communicators_.end()) return found->second;
    const int gpu = gpus_[rank_];
    Communicator made{key_, gpus_, {gpu, Machine::get().next_pool_stream(gpu, /*high_priority=*/false)}};
    if (peer != kAll) {
      made.gpus = {gpus_[std::min(rank_, peer)], gpus_[std::max(rank_, peer)]};
      made.name += fmt::format("/{}-{}", made.gpus[0], made.gpus[1]);
    }
    Machine::get().meet_hosts(gpu, Machine::get().find_meeting(made.name, made.gpus),
                              "it makes communicator " + made.name, *aborted_);
    return communicators_[peer] = made;
  }

  WorkPointer launch(const std::string& operation, size_t bytes, Part part, int peer = kAll) {
    const PlainCpuScope plain;
    Machine& machine = Machine::get();
    Communicator& communicator = communicator_for(peer);
    const int gpu = communicator.stream.gpu;
    const auto meeting =
        machine.find_meeting(fmt::format("{}#{}", communicator.name, communicator.operations++), communicator.gpus);
    Kernel kernel{.name = "nccl::" + operation, .meeting = meeting, .aborted = aborted_};
    for (const bool writes : {false, true}) {
      for (at::Tensor& tensor : writes ? part.outputs : part.inputs) {
        if (!tensor.defined()) continue;
        TORCH_CHECK(tensor.device() == at::Device(kDevice, gpu) && tensor.is_contiguous(), "NCCL got an unfit tensor");
        tensor = use(kernel, tensor, writes);
      }
    }
    kernel.run = [outputs = part.outputs] {
      for (const at::Tensor& output : outputs) {
        if (output.defined() && output.numel() > 0) std::memset(output.data_ptr(), 0, output.nbytes());
      }
    };
    const int sender = operation == "send" ? rank_ : peer;
    machine.update([&] {
      meeting->members.at(gpu).call =
          fmt::format("{} of {} bytes", peer == kAll ? operation : fmt::format("from {}", sender), bytes);
      if (!meeting->carry_out) meeting->carry_out = Trade{std::vector<Part>(communicator.gpus.size())};
      meeting->carry_out.target<Trade>()->parts[std::ranges::find(communicator.gpus, gpu) - communicator.gpus.begin()] =
          part;
    });
    machine.make_wait(communicator.stream, machine.record(stream_on({kDevice, static_cast<at::DeviceIndex>(gpu)})));
    machine.launch(communicator.stream, std::move(kernel));
    communicator.last = machine.record(communicator.stream);
    return c10::make_intrusive<Work>(gpu, communicator.last);
  }

  const std::vector<int> gpus_;
  const std::string key_;
  const std::shared_ptr<bool> aborted_ = std::make_shared<bool>(false);
  std::map<int, Communicator> communicators_;
};

}  // namespace

bool has_started_cuda() { return cuda_started; }

}  // namespace mock

bool built_with_cuda() { return true; }

int gpu_count() {
  mock::cuda_started = true;
  const std::string visible = detail::variable("CUDA_VISIBLE_DEVICES");
  return visible.empty() ? 0 : 1 + static_cast<int>(std::ranges::count(visible, ','));
}

GpuProperties gpu_properties(at::Device device) {
  const mock::Options options = mock::Machine::get().options();
  return {options.name, options.has_bfloat16, options.free_memory.at(device.index())};
}

int gpu_generation(at::Device /*device*/) { return 9; }

std::string gpu_uuid(at::Device device) { return device.str(); }

detail::BackendPointer detail::make_nccl_backend(const Roster& roster, const std::string& key) {
  return c10::make_intrusive<mock::Nccl>(roster, key);
}

}  // namespace braid
