#pragma once

#include "data/tables/module.h"

#include <arrow/result.h>

namespace braid::data {

void read_parquet(const TableRequest& request);
/// Arrow's IPC formats: the file, which is also Feather, and the stream.
void read_arrow(const TableRequest& request);
void read_csv(const TableRequest& request);

/// Throws a BadRecord with Arrow's message if an operation has failed.
void require(const arrow::Status& status);

template <typename Value>
Value require(arrow::Result<Value> result) {
  require(result.status());
  return std::move(result).ValueUnsafe();
}

}  // namespace braid::data
