#pragma once

#include <braid/comm/future.h>
#include <braid/comm/types.h>

#include <memory>
#include <string>
#include <vector>

namespace braid {

namespace detail {
struct Connection;
struct Request;
struct Tag;
}  // namespace detail

/// Ranks that communicate. A small handle: copies refer to the same group.
///
/// Every rank must issue a group's collectives in the same order. They are asynchronous, any number may be pending on
/// any number of groups, and their futures may be waited for in any order. Leave the tensors alone until then. A list
/// of tensors is one collective, and may mix dtypes. Tensors may have any strides; autograd sees nothing.
/// Reductions take float, double, half, bfloat16 (both summed in float), int32, int64 and uint8.
class Group {
 public:
  /// A group of one, in which every collective is a local copy or nothing.
  Group() = default;

  int rank() const;
  int size() const;
  const std::string& name() const { return name_; }

  /// Shm, Gloo or Nccl. A group of one needs none, and says Auto.
  Backend backend() const;
  /// Where this rank computes. Tensors may be there or on the CPU, alike on all ranks. Waiting for an operation of
  /// NCCL's makes the current stream wait, and not the host. If the ranks disagree in it, a later call throws.
  at::Device device() const { return device_; }

  /// Whether both are handles to one group. All groups of one are equal.
  bool operator==(const Group& other) const { return connection_ == other.connection_; }

  /// Whether the member of `other` that has that `rank` there is a member of this group too.
  bool includes(const Group& other, int rank) const;

  /// Replaces each tensor by its reduction over the ranks. Every rank gets the same bits.
  Future all_reduce(at::TensorList tensors, Reduce reduce = Reduce::Sum) const;

  /// Fills `outputs[i]`, which has `size()` times the elements of `inputs[i]`, with every rank's `inputs[i]` in rank
  /// order. An input may be this rank's own slice of its output. A floating-point input is cast to the dtype of a
  /// floating-point output, in which it also travels.
  Future all_gather(at::TensorList outputs, at::TensorList inputs) const;

  /// Fills `outputs[i]` with slice `rank()` of the reduction of `inputs[i]`, which has `size()` times its elements.
  /// An output may be this rank's own slice of its input. Otherwise the inputs are left as they are.
  Future reduce_scatter(at::TensorList outputs, at::TensorList inputs, Reduce reduce = Reduce::Sum) const;

  /// Copies the tensors of rank `root` to every other rank.
  Future broadcast(at::TensorList tensors, int root) const;

  /// Sends `input_splits[r]` rows of `input` to rank r, and fills `output_splits[r]` rows of `output` from rank r.
  /// Rows run along dimension 0, in rank order. Empty splits mean equal parts.
  Future all_to_all(const at::Tensor& output, const at::Tensor& input, at::IntArrayRef output_splits = {},
                    at::IntArrayRef input_splits = {}) const;

  /// Done once every rank has called it. With NCCL, the call first waits until the other ranks are known to agree in
  /// every operation that this rank has waited for.
  Future barrier() const;

  /// The n-th send to a peer meets that peer's n-th receive from this rank, which has the same size in bytes. Neither
  /// call blocks, and both are independent of the group's collectives. A send may not end until it is received.
  /// With NCCL alone, the first transfer between two ranks blocks until both have come to one. So in a ring, have the
  /// pairs meet in one order first.
  Future send(const at::Tensor& tensor, int peer) const;
  Future recv(const at::Tensor& tensor, int peer) const;
  /// Several tensors as one transfer.
  Future send_batch(at::TensorList tensors, int peer) const;
  Future recv_batch(at::TensorList tensors, int peer) const;

  /// Every rank's `text`, in rank order. A blocking collective for small control data of any length.
  std::vector<std::string> all_gather_text(const std::string& text) const;

  /// The group of the ranks that pass the same `color`, in their present order. A blocking collective.
  Group split(int color, std::string name) const;

  /// Internal. A handle to this group whose operations carry `name`, so that ranks fail with both names if one calls
  /// through it and another does not. Every rank makes the group's tagged handles in the same order.
  Group tagged(std::string name) const;

  /// Internal, for `init` and `split`. A null connection makes a group of one.
  Group(std::shared_ptr<const detail::Connection> connection, std::string name, at::Device device = at::kCPU);

 private:
  Future issue(detail::Request request) const;
  void check_peer(Operation operation, int peer) const;

  std::shared_ptr<const detail::Connection> connection_;
  std::shared_ptr<const detail::Tag> tag_;
  std::string name_ = "world";
  at::Device device_ = at::kCPU;
};

}  // namespace braid
