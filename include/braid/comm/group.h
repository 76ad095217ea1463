#pragma once

/// \file
/// A group of ranks, with its collectives and its point-to-point transfers.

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

/// A set of ranks that communicate, like c10d's `ProcessGroup`. A `Group` is a small handle: its copies refer to the
/// same group.
///
/// Every rank must issue a group's collectives in the same order. Collectives are asynchronous: any number may be
/// pending on any number of groups, and their futures may be waited for in any order. Do not use a collective's tensors
/// until its future has been waited for. A list of tensors is one collective, and may mix dtypes. Tensors may have any
/// strides. Autograd does not record collectives. Reductions take float, double, half, bfloat16, int32, int64 and
/// uint8, and sum half and bfloat16 in float.
class Group {
 public:
  /// A group of one, in which every collective is a local copy or nothing.
  Group() = default;

  /// This process's index in the group, from 0 to `size() - 1`.
  int rank() const;
  /// The number of ranks in the group.
  int size() const;
  /// The name by which error messages and a `CommCounter` refer to the group: "world", or the name given to `split`.
  const std::string& name() const { return name_; }

  /// The backend that carries the group's traffic. A group of one rank needs none, and returns `Backend::Auto`.
  Backend backend() const;
  /// The device on which this rank computes. A collective's tensors may be on that device or on the CPU, but all ranks
  /// must make the same choice. Waiting for an NCCL operation makes the current stream wait, and not the host. If the
  /// ranks disagree about an NCCL operation, a later call throws.
  at::Device device() const { return device_; }

  /// Whether both are handles to one group. All groups of one are equal.
  bool operator==(const Group& other) const { return connection_ == other.connection_; }

  /// Whether the process that has the rank `rank` in `other` is a member of this group too.
  bool includes(const Group& other, int rank) const;

  /// Replaces each tensor by its reduction over the ranks. Every rank gets the same bits.
  Future all_reduce(at::TensorList tensors, Reduce reduce = Reduce::Sum) const;

  /// Fills `outputs[i]`, which has `size()` times the elements of `inputs[i]`, with every rank's `inputs[i]` in rank
  /// order. An input may be this rank's own slice of its output. A floating-point input is cast to the dtype of a
  /// floating-point output, in which it also travels.
  Future all_gather(at::TensorList outputs, at::TensorList inputs) const;

  /// An all-gather in which rank r gives `rows[r]` rows, which may be none. Rows run along dimension 0. Every rank
  /// passes the same `rows`, and `outputs[i]` has as many rows as their sum, of the shape and dtype of `inputs[i]`'s.
  Future all_gather_uneven(at::TensorList outputs, at::TensorList inputs, at::IntArrayRef rows) const;

  /// Returns every rank's `input`, in rank order. The tensors may differ in their number of rows, and `at::cat` joins
  /// them. A rank without rows may pass `at::empty({0})`, whatever the shape and dtype of the other ranks' rows. The
  /// call blocks, because the ranks first exchange their shapes.
  Tensors all_gather_uneven(const at::Tensor& input) const;

  /// Fills `outputs[i]` with slice `rank()` of the reduction of `inputs[i]`, which has `size()` times its elements.
  /// An output may be this rank's own slice of its input. Otherwise the inputs are left as they are.
  Future reduce_scatter(at::TensorList outputs, at::TensorList inputs, Reduce reduce = Reduce::Sum) const;

  /// Copies the tensors of rank `root` to every other rank.
  Future broadcast(at::TensorList tensors, int root) const;

  /// Replaces each tensor of rank `root` by its reduction over the ranks. The other ranks' tensors stay as they are.
  Future reduce(at::TensorList tensors, int root, Reduce reduce = Reduce::Sum) const;

  /// On rank `root`, fills `outputs[i]`, which has `size()` times the elements of `inputs[i]`, with every rank's
  /// `inputs[i]` in rank order. The other ranks do not use `outputs`, and may pass `{}`.
  Future gather(at::TensorList outputs, at::TensorList inputs, int root) const;

  /// Fills `outputs[i]` with slice `rank()` of rank `root`'s `inputs[i]`, which has `size()` times its elements. The
  /// other ranks do not use `inputs`, and may pass `{}`.
  Future scatter(at::TensorList outputs, at::TensorList inputs, int root) const;

  /// Sends `input_splits[r]` rows of `input` to rank r, and fills `output_splits[r]` rows of `output` from rank r.
  /// Rows run along dimension 0, in rank order. Empty splits mean equal parts.
  Future all_to_all(const at::Tensor& output, const at::Tensor& input, at::IntArrayRef output_splits = {},
                    at::IntArrayRef input_splits = {}) const;

  /// Returns a future that completes once every rank has called `barrier`. With NCCL, the call first waits until the
  /// other ranks are known to agree about every operation that this rank has waited for.
  Future barrier() const;

  /// Starts sending `tensor` to rank `peer`. The n-th send to a peer meets that peer's n-th receive from this rank,
  /// which must have the same size in bytes. Neither call blocks, and both are independent of the group's collectives.
  /// A send may not complete until it has been received. With NCCL only, the first transfer between two ranks blocks
  /// until both ranks have reached it, so in a ring the pairs must first meet in one order.
  Future send(const at::Tensor& tensor, int peer) const;
  /// Starts receiving into `tensor` from rank `peer`, under the rules of `send`.
  Future recv(const at::Tensor& tensor, int peer) const;
  /// Sends several tensors as one transfer, which the peer receives with `recv_batch`.
  Future send_batch(at::TensorList tensors, int peer) const;
  /// Receives the tensors of one `send_batch` of rank `peer`.
  Future recv_batch(at::TensorList tensors, int peer) const;

  /// Every rank's `text`, in rank order. A blocking collective for small control data of any length.
  std::vector<std::string> all_gather_text(const std::string& text) const;

  /// The group of the ranks that pass the same `color`, in their present order. A blocking collective.
  Group split(int color, std::string name) const;

  /// \private Returns a handle to this group whose operations carry `name`. If one rank calls through this handle and
  /// another does not, both fail with both names. Every rank makes the group's tagged handles in the same order.
  Group tagged(std::string name) const;

  /// \private For `init` and `split`. A null connection makes a group of one.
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
