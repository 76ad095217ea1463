// Parquet and Arrow's IPC formats. Arrow is told to start no thread and to read nothing ahead, and it allocates with
// malloc, so that what it frees is there for the tokenizer and the model.

#include "data/tables/json_row.h"
#include "data/tables/readers.h"

#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/util/byte_size.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <sys/mman.h>

#include <algorithm>

namespace braid::data {
namespace {

using Layout = std::shared_ptr<const RowLayout>;

/// How many rows make about `kBytesOfRows`. A dictionary hides the size of its rows, so there is a limit.
int64_t rows_at_a_time(int64_t rows, int64_t bytes) {
  constexpr double kMostRows = 1024;
  const double bytes_of_row = std::max<double>(bytes, 1) / std::max<double>(rows, 1);
  return static_cast<int64_t>(std::clamp(kBytesOfRows / bytes_of_row, 1.0, kMostRows));
}

/// Hands on `batch`, which has the columns of `layout`, a slice at a time.
void take_batch(const std::shared_ptr<arrow::RecordBatch>& batch, const Layout& layout, int64_t position,
                const TakeRows& take) {
  require(batch->Validate());
  const int64_t bytes = arrow::util::TotalBufferSize(*batch);
  const int64_t step = rows_at_a_time(batch->num_rows(), bytes);
  for (int64_t begin = 0; begin < batch->num_rows(); begin += step) {
    const int64_t end = std::min(begin + step, batch->num_rows());
    const auto for_each = [columns = batch->columns(), layout, begin, end](const Rows::Visit& visit) {
      std::string json;
      for (int64_t row = begin; row < end; ++row) {
        layout->write(json, [&](size_t column) { append_json(*columns[column], row, json); });
        visit(json);
      }
    };
    take({for_each, static_cast<size_t>((1 + (bytes / batch->num_rows())) * (end - begin)), position});
  }
}

void append_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
  if (field.is_leaf()) leaves.push_back(field.column_index);
  for (const parquet::arrow::SchemaField& child : field.children) append_leaves(child, leaves);
}

std::unique_ptr<parquet::arrow::FileReader> open_parquet(const std::filesystem::path& file) {
  // A buffered stream reads a page at a time, and not a row group's whole column.
  parquet::ReaderProperties properties(arrow::system_memory_pool());
  properties.enable_buffered_stream();
  properties.set_buffer_size(kBytesOfRows);
  properties.set_page_checksum_verification(true);
  parquet::ArrowReaderProperties arrow_properties(/*use_threads=*/false);
  arrow_properties.set_pre_buffer(false);
  arrow_properties.set_arrow_extensions_enabled(true);
  parquet::arrow::FileReaderBuilder builder;
  require(builder.OpenFile(file, /*memory_map=*/false, properties));
  return require(builder.memory_pool(arrow::system_memory_pool())->properties(arrow_properties)->Build());
}

/// Reads either of the IPC formats from a file's bytes.
class IpcReader {
 public:
  /// Reads the given columns, or all if none is given.
  IpcReader(const std::shared_ptr<arrow::io::MemoryMappedFile>& file, const std::vector<int>& columns) : file_(file) {
    arrow::ipc::IpcReadOptions options;
    options.memory_pool = arrow::system_memory_pool();
    options.use_threads = false;
    options.included_fields = columns;
    require(file->Seek(0));
    if (require(file->ReadAt(0, 6))->ToString() == "ARROW1") {
      batches_ = require(arrow::ipc::RecordBatchFileReader::Open(file, options));
    } else {
      stream_ = require(arrow::ipc::RecordBatchStreamReader::Open(file, options));
    }
  }

  std::vector<std::string> column_names() const {
    return (stream_ ? stream_->schema() : batches_->schema())->field_names();
  }

  /// Null at the end.
  std::shared_ptr<arrow::RecordBatch> next() {
    if (stream_) return require(stream_->Next());
    return done_ < batches_->num_record_batches() ? require(batches_->ReadRecordBatch(done_++)) : nullptr;
  }

  int64_t position() const {
    return stream_ ? require(file_->Tell()) : require(file_->GetSize()) / batches_->num_record_batches() * done_;
  }

 private:
  std::shared_ptr<arrow::io::MemoryMappedFile> file_;
  std::shared_ptr<arrow::RecordBatchReader> stream_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> batches_;
  int done_ = 0;
};

}  // namespace

void read_parquet(const TableRequest& request) {
  const auto reader = open_parquet(request.input.path);
  const std::vector<parquet::arrow::SchemaField>& fields = reader->manifest().schema_fields;
  std::vector<std::string> names;
  for (const auto& field : fields) names.push_back(field.field->name());
  const auto layout = std::make_shared<const RowLayout>(names, request.wanted);
  std::vector<int> leaves;
  for (const int column : layout->indices()) append_leaves(fields[column], leaves);

  const auto metadata = reader->parquet_reader()->metadata();
  const double bytes_of_row = file_size(request.input.path) / std::max<double>(metadata->num_rows(), 1);
  double position = 0;
  for (int index = 0; index < metadata->num_row_groups(); ++index) {
    const auto group = metadata->RowGroup(index);
    uint64_t bytes = 0;
    for (const int leaf : leaves) bytes += group->ColumnChunk(leaf)->total_uncompressed_size();
    reader->set_batch_size(rows_at_a_time(group->num_rows(), bytes));
    const auto batches = require(reader->GetRecordBatchReader({index}, leaves));
    int64_t rows = 0;
    while (const auto batch = require(batches->Next())) {
      rows += batch->num_rows();
      position += bytes_of_row * batch->num_rows();
      take_batch(batch, layout, static_cast<int64_t>(position), request.take);
    }
    if (rows != group->num_rows())
      require(arrow::Status::Invalid("a row group has ", rows, " of its ", group->num_rows(), " rows"));
  }
}

// One record batch may be the whole corpus. So the file is mapped, and its pages are given back as reading goes on.
void read_arrow(const TableRequest& request) {
  constexpr size_t kMostResident = 8 << 20;
  const auto file = require(arrow::io::MemoryMappedFile::Open(request.input.path, arrow::io::FileMode::READ));
  const auto mapping = require(file->ReadAt(0, require(file->GetSize())));
  size_t resident = 0;
  const auto take = [&](Rows rows) {
    resident += std::max(rows.bytes, kBytesOfRows);
    request.take(std::move(rows));
    if (resident < kMostResident) return;
    madvise(const_cast<uint8_t*>(mapping->data()), mapping->size(), MADV_DONTNEED);
    resident = 0;
  };
  const auto layout = std::make_shared<const RowLayout>(IpcReader(file, {}).column_names(), request.wanted);
  IpcReader reader(file, layout->indices());
  while (const auto batch = reader.next()) take_batch(batch, layout, reader.position(), take);
}

}  // namespace braid::data
