#include "comm/nccl/environment.h"

#include "support/network.h"

#include <cstdlib>

namespace braid::detail {

void configure_nccl(const std::string& address, const std::string& interface) {
  // c10d would abort a process whose watchdog has been silent for eight minutes, as a suspended one's is.
  setenv("TORCH_NCCL_ENABLE_MONITORING", "0", /*replace=*/0);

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
