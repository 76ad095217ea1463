#pragma once

#include <braid/comm/types.h>

#include <ATen/record_function.h>

#include <unordered_set>

namespace braid::detail {

/// While this object lives, it notes the memory that the thread's operators allocate.
class NewTensors {
 public:
  NewTensors();
  NewTensors(const NewTensors&) = delete;
  NewTensors& operator=(const NewTensors&) = delete;
  ~NewTensors();

  /// Whether an operator has allocated the tensor's memory since this object was made.
  bool contains(const at::Tensor& tensor) const;

 private:
  static void note_results(const at::RecordFunction& call, at::ObserverContext* context);

  NewTensors* outer_;
  at::CallbackHandle callback_;
  std::unordered_set<const void*> storages_;
};

}  // namespace braid::detail
