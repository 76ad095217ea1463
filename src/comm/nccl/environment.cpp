#include "comm/nccl/environment.h"

#include "support/network.h"

#include <cstdlib>

namespace braid::detail {

void configure_nccl_errors() {
  // c10d would abort a process whose watchdog has been silent for eight minutes, as a suspended one's is.
  setenv("TORCH_NCCL_ENABLE_MONITORING", "0", /*replace=*/0);
  // braid's watchdog ends a failed job, with its cause. c10d's would abort the process, and torchrun tells it to.
  for (const char* name :
       {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_RETHROW_CUDA_ERRORS", "TORCH_NCCL_BLOCKING_WAIT",
        "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"}) {
    setenv(name, "0", /*replace=*/1);
  }
}

void choose_nccl_interface(const std::string& interface) {
  setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), /*replace=*/1);
}

void configure_nccl_network(const std::string& address, const std::string& interface) {
  // NCCL listens on an interface of its own choice, which is never loopback. Clusters set these variables for all jobs,
  // and so they give way in a job on one host, whose data goes between the GPUs or through shared memory.
  const bool one_host = is_loopback(address);
  const std::string own = "=" + (one_host || interface.empty() ? interface_of_address(address) : interface);
  setenv("NCCL_SOCKET_IFNAME", own.c_str(), /*replace=*/one_host || !interface.empty() ? 1 : 0);
  if (!one_host) return;
  setenv("NCCL_NET", "Socket", /*replace=*/1);
  setenv("NCCL_NET_PLUGIN", "none", /*replace=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*replace=*/1);
  setenv("NCCL_OOB_NET_ENABLE", "0", /*replace=*/1);
  unsetenv("NCCL_COMM_ID");
}

}  // namespace braid::detail
