#pragma once

/// \file
/// Joining from a program whose ranks already know each other, through c10d or MPI.
///
/// Each function is a blocking collective that needs no environment variable, and returns an ordinary `Group` with
/// connections of its own. braid uses the program's store, process group or function only during the call. A process
/// may join any number of times, also with different ranks. The functions differ from `init` in two defaults: they
/// never raise the number of intra-op threads, and if the program has chosen the ranks' GPUs, the ranks keep those.

#include <braid/comm/init.h>

#include <c10/util/intrusive_ptr.h>

#include <cstddef>
#include <functional>

/// \cond
namespace c10d {
class Backend;
class ProcessGroup;
class Store;
}  // namespace c10d
/// \endcond

namespace braid {

/// Joins `size` ranks that share `store`, such as a TCPStore or a FileStore. braid's keys begin with "braid/". Groups
/// that join through one store at the same time each need a `c10d::PrefixStore` of their own.
Group init_from_store(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                      const InitOptions& options = {});

/// Joins the members of `group`, which may be a subgroup. Each member keeps the rank that it has in `group`.
Group init_from_process_group(c10d::ProcessGroup& group, const InitOptions& options = {});
/// The same for a c10d backend, such as `ProcessGroupGloo`, `ProcessGroupNCCL` or `ProcessGroupMPI`.
Group init_from_process_group(c10d::Backend& group, const InitOptions& options = {});

/// A blocking broadcast, like `MPI_Bcast`: copies the `bytes` bytes at `data` on rank `root` to `data` on every other
/// rank. The function reports a failure by throwing.
using BroadcastFunction = std::function<void(void* data, size_t bytes, int root)>;

/// Joins `size` ranks that `broadcast` connects. braid calls `broadcast` in the calling thread, with every rank as the
/// root in turn. The timeout does not apply while `broadcast` runs.
Group init_from_broadcast(const BroadcastFunction& broadcast, int rank, int size, const InitOptions& options = {});

}  // namespace braid
