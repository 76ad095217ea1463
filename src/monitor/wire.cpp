#include "monitor/wire.h"

#include "support/network.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace braid::detail {

Wire Wire::connect(const std::string& address, int port, std::chrono::seconds patience) {
  Descriptor socket = connect_to(*resolve(address, port), patience);
  if (!socket) throw Error("cannot reach rank 0 at {}:{}: {}", address, port, system_reason());
  return Wire(std::move(socket));
}

Wire::Wire(Descriptor socket) : socket_(std::move(socket)) {
  const int yes = 1;
  setsockopt(descriptor(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
}

// A broken connection is left for `receive` to find, behind whatever arrived before the break.
bool Wire::congested() {
  if (outbox_.empty()) return false;
  const auto sent = ::send(descriptor(), outbox_.data(), outbox_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) outbox_.erase(0, sent);
  return !outbox_.empty();
}

void Wire::send(const nlohmann::json& message) {
  outbox_ += message.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
  congested();
}

std::optional<nlohmann::json> Wire::receive() {
  constexpr size_t kLongestMessage = size_t{1} << 20;
  size_t end = inbox_.find('\n');
  for (; !closed_ && end == std::string::npos; end = inbox_.find('\n')) {
    std::array<char, 4096> block;
    const auto count = recv(descriptor(), block.data(), block.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return std::nullopt;
    if (count > 0) inbox_.append(block.data(), count);
    closed_ = count <= 0 || inbox_.size() > kLongestMessage;
  }
  if (closed_) return std::nullopt;
  auto message = nlohmann::json::parse(inbox_.substr(0, end), nullptr, /*allow_exceptions=*/false);
  inbox_.erase(0, end + 1);
  closed_ = !message.is_object();
  if (closed_) return std::nullopt;
  return std::make_optional(std::move(message));
}

Listener::Listener(const std::string& address) : socket_(listen_on(*resolve(address, 0))) {
  if (!socket_) throw Error("cannot listen on {}: {}", address, system_reason());
  fcntl(descriptor(), F_SETFL, O_NONBLOCK);
}

int Listener::port() const { return bound_to(socket_).second; }

std::optional<Wire> Listener::accept() const {
  Descriptor socket(accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!socket && errno == EMFILE) throw Error("rank 0 needs an open file for each rank: {}", system_reason());
  if (!socket) return std::nullopt;
  return Wire(std::move(socket));
}

}  // namespace braid::detail
