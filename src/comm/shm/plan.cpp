#include "comm/shm/plan.h"

// Every pair of ranks has a ring each way, so every operation is direct: a rank sends each peer what that peer needs,
// straight from the user's tensors. An all-gather sends its input to all. A reduce-scatter sends slice r to rank r,
// which reduces the slices in rank order as they arrive. A gather or a reduce sends to its root alone. All ranks trade
// headers in every collective, so each of them notices a disagreement.
//
// An all-reduce of S bytes on n ranks is a reduce-scatter and then an all-gather, 2 S (n - 1) / n bytes from each rank.
// Sending everything to everyone takes S (n - 1) bytes but a single round, so it wins on two ranks and for small S.
// Both add in the same order, and give the same bits.

namespace braid::detail::shm {
namespace {

constexpr size_t kLargestOneRoundTraffic = size_t{64} << 10;

Bytes bytes_of(const at::Tensor& tensor) {
  return tensor.numel() == 0 ? Bytes() : Bytes(static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes());
}

class Planner {
 public:
  Planner(const Request& request, int rank, int ranks)
      : request_(request), header_(Header::of(request)), rank_(rank), ranks_(ranks) {}

  std::vector<Step> steps() && {
    switch (request_.operation) {
      case Operation::AllReduce:
        all_reduce();
        break;
      case Operation::AllGather:
      case Operation::AllGatherUneven:
        gather([&](size_t i) { return bytes_of(request_.inputs[i]); });
        break;
      case Operation::ReduceScatter:
        reduce([&](size_t i, int peer) { return slice_of(request_.inputs[i], peer); },
               [&](size_t i) { return bytes_of(request_.outputs[i]); });
        break;
      case Operation::Broadcast:
      case Operation::Gather:
      case Operation::Scatter:
      case Operation::Reduce:
        rank_ == request_.peer ? serve_as_root() : serve_root();
        break;
      case Operation::AllToAll:
        all_to_all();
        break;
      case Operation::Barrier:
        begin_round();
        break;
      case Operation::Send:
        steps_.emplace_back().outgoing.push_back(transfer(request_.inputs));
        break;
      case Operation::Recv:
        steps_.emplace_back().incoming.push_back(transfer(request_.outputs));
        break;
    }
    return std::move(steps_);
  }

 private:
  Bytes slice_of(const at::Tensor& tensor, int rank) const {
    const auto edge = [&](int at) { return request_.part_start(tensor.numel(), at, ranks_) * tensor.itemsize(); };
    return bytes_of(tensor).subspan(edge(rank), edge(rank + 1) - edge(rank));
  }

  static void add(Stream& stream, Bytes run) {
    if (!run.empty()) stream.runs.push_back(run);
  }

  Stream transfer(const Tensors& tensors) const {
    Stream stream{request_.peer, header_};
    for (const auto& tensor : tensors) add(stream, bytes_of(tensor));
    return stream;
  }

  static void keep(Step& step, Bytes destination, Bytes source) {
    if (!source.empty() && destination.data() != source.data()) step.copies.emplace_back(destination, source.data());
  }

  /// A step in which this rank trades headers with every peer.
  Step& begin_round() {
    Step& step = steps_.emplace_back();
    step.follows = steps_.size() > 1;
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer != rank_) step.outgoing.push_back({peer, header_});
    }
    step.incoming = step.outgoing;
    return step;
  }

  /// Sends `part(i)` to everyone, as this rank's slice of output i.
  template <typename Part>
  void gather(const Part& part) {
    Step& step = begin_round();
    for (size_t i = 0; i < request_.outputs.size(); ++i) {
      for (Stream& stream : step.outgoing) add(stream, part(i));
      for (Stream& stream : step.incoming) add(stream, slice_of(request_.outputs[i], stream.peer));
      keep(step, slice_of(request_.outputs[i], rank_), part(i));
    }
  }

  /// Sends `term(i, peer)` to each peer, and reduces the terms for this rank into `result(i)`.
  template <typename Terms, typename Result>
  Step& reduce(const Terms& term, const Result& result) {
    Step& step = begin_round();
    for (size_t i = 0; i < request_.outputs.size(); ++i) {
      for (Stream& stream : step.outgoing) add(stream, term(i, stream.peer));
      for (Stream& stream : step.incoming) add(stream, result(i));
      if (!result(i).empty()) step.terms.push_back({term(i, rank_).data(), request_.outputs[i].scalar_type()});
    }
    return step;
  }

  void all_reduce() {
    if (ranks_ == 2 || header_.bytes * (ranks_ - 1) <= kLargestOneRoundTraffic) {
      const auto whole = [&](size_t i) { return bytes_of(request_.outputs[i]); };
      reduce([&](size_t i, int /*peer*/) { return whole(i); }, whole).in_place = true;
      return;
    }
    const auto slice = [&](size_t i, int peer) { return slice_of(request_.outputs[i], peer); };
    const auto own_slice = [&](size_t i) { return slice(i, rank_); };
    reduce(slice, own_slice);
    gather(own_slice);
  }

  /// The root's side of a broadcast, a gather, a scatter or a reduce.
  void serve_as_root() {
    const auto output = [&](size_t i) { return bytes_of(request_.outputs[i]); };
    if (request_.operation == Operation::Reduce) {
      reduce([&](size_t i, int peer) { return peer == rank_ ? output(i) : Bytes(); }, output);
      return;
    }
    Step& step = begin_round();
    for (size_t i = 0; i < request_.outputs.size(); ++i) {
      if (request_.operation == Operation::Broadcast) {
        for (Stream& stream : step.outgoing) add(stream, output(i));
      } else if (request_.operation == Operation::Gather) {
        for (Stream& stream : step.incoming) add(stream, slice_of(request_.outputs[i], stream.peer));
        keep(step, slice_of(request_.outputs[i], rank_), bytes_of(request_.inputs[i]));
      } else {
        for (Stream& stream : step.outgoing) add(stream, slice_of(request_.inputs[i], stream.peer));
        keep(step, output(i), slice_of(request_.inputs[i], rank_));
      }
    }
  }

  /// The side of any other rank, whose inputs go to the root and whose outputs come from it.
  void serve_root() {
    Step& step = begin_round();
    const int root = request_.peer - (request_.peer > rank_ ? 1 : 0);
    for (const auto& tensor : request_.inputs) add(step.outgoing[root], bytes_of(tensor));
    for (const auto& tensor : request_.outputs) add(step.incoming[root], bytes_of(tensor));
  }

  void all_to_all() {
    Step& step = steps_.emplace_back();
    Bytes input = bytes_of(request_.inputs[0]);
    Bytes output = bytes_of(request_.outputs[0]);
    for (int peer = 0; peer < ranks_; ++peer) {
      const Bytes sent = input.first(request_.input_bytes[peer]);
      const Bytes received = output.first(request_.output_bytes[peer]);
      input = input.subspan(sent.size());
      output = output.subspan(received.size());
      if (peer == rank_) {
        keep(step, received, sent);
      } else {
        add(step.outgoing.emplace_back(Stream{peer, Header::of_part(sent.size())}), sent);
        add(step.incoming.emplace_back(Stream{peer, Header::of_part(received.size())}), received);
      }
    }
  }

  const Request& request_;
  Header header_;
  int rank_;
  int ranks_;
  std::vector<Step> steps_;
};

}  // namespace

std::vector<Step> plan(const Request& request, int rank, int ranks) { return Planner(request, rank, ranks).steps(); }

}  // namespace braid::detail::shm
