#include "data/tables/readers.h"

#include <parquet/exception.h>

#include <algorithm>

namespace braid::data {

void require(const arrow::Status& status) {
  if (status.ok()) return;
  if (status.IsOutOfMemory()) throw std::bad_alloc();
  std::string reason = status.message();
  std::ranges::replace(reason, '\n', ' ');
  throw BadRecord("the file is damaged or cut short at or after this row; download or write it again. Arrow says: {}",
                  reason);
}

void braid_read_table(const TableRequest& request) {
  if (request.input.kind == Input::Kind::Csv) return read_csv(request);
  if (request.input.kind == Input::Kind::Arrow) return read_arrow(request);
  try {
    read_parquet(request);
  } catch (const parquet::ParquetException& error) {
    require(arrow::Status::IOError(error.what()));
  }
}

}  // namespace braid::data
