// A dissemination barrier, which takes log2(n) rounds for n ranks where Gloo's all-gather takes n - 1. Before the round
// of *distance* d, each rank has heard of the d ranks that end with itself, around the ring. It keeps one of them that
// differs from itself, its *dissenter*. It sends itself and its dissenter to the rank d after it, which has then heard
// of 2d ranks: if the sender agrees with the receiver, so does every rank that agrees with the sender.

#include "comm/gloo/agreement.h"

#include <ATen/ATen.h>

namespace braid::detail {

Caller find_dissenter(c10d::Backend& backend, Lane& lane, const Header& own) {
  constexpr int kTag = 1;  // Sends and receives have 0.
  struct Message {
    Caller sender;
    Caller dissenter;
  };
  const int rank = backend.getRank();
  const int size = backend.getSize();
  // Gloo may still use the tensors after a failure, so they own the messages.
  Tensors outgoing{at::empty({sizeof(Message)}, at::kByte)};
  Tensors incoming{at::empty({sizeof(Message)}, at::kByte)};
  Message& known = *new (outgoing[0].data_ptr()) Message{{rank, own}, {rank, own}};
  const auto& heard = *static_cast<const Message*>(incoming[0].const_data_ptr());
  for (int distance = 1; distance < size; distance *= 2) {
    lane.complete({{backend.recv(incoming, (rank + size - distance) % size, kTag), [] {}},
                   {backend.send(outgoing, (rank + distance) % size, kTag), [] {}}});
    for (const Caller& other : {heard.sender, heard.dissenter}) {
      if (other.header != own && (known.dissenter.rank == rank || other.rank < known.dissenter.rank))
        known.dissenter = other;
    }
  }
  return known.dissenter;
}

}  // namespace braid::detail
