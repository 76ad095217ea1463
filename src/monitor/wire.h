#pragma once

#include "support/descriptor.h"

#include <nlohmann/json.hpp>

#include <chrono>
#include <optional>
#include <string>

namespace braid::detail {

/// A TCP connection that carries lines of JSON, and on which no call blocks.
class Wire {
 public:
  /// Waits for at most `patience`, and throws an Error if nobody answers.
  static Wire connect(const std::string& address, int port, std::chrono::seconds patience);

  explicit Wire(Descriptor socket);

  int descriptor() const { return socket_.get(); }
  /// Whether the other end has not yet taken what was sent before.
  bool congested();
  void send(const nlohmann::json& message);
  /// The next message, if it has arrived whole.
  std::optional<nlohmann::json> receive();
  /// Whether `receive` has met the end, or something that is no message.
  bool closed() const { return closed_; }

 private:
  Descriptor socket_;
  std::string outbox_;
  std::string inbox_;
  bool closed_ = false;
};

/// A socket that listens on a free port of a numeric address.
class Listener {
 public:
  explicit Listener(const std::string& address);

  int port() const;
  int descriptor() const { return socket_.get(); }
  /// A connection, if one is waiting.
  std::optional<Wire> accept() const;

 private:
  Descriptor socket_;
};

}  // namespace braid::detail
