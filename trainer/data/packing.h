#pragma once

// Packs whole records into samples.
//
// A record of n tokens takes n - 1 positions of a sample: its last token is only a target. The records are taken a few
// thousand at a time, longest first, and each goes into the fullest sample that has room for it (best-fit decreasing).

#include "data/record_walk.h"
#include "data/token_file.h"

#include <filesystem>
#include <memory>

namespace braid::data {

/// What a sample of `seq_len` positions can take of a record.
struct Fit {
  enum class Outcome : uint8_t {
    Whole,
    Split,      ///< All of the record is trained on, as a document is, so it continues in other samples.
    Cut,        ///< The record's end is lost.
    TooLong,    ///< The record is dropped, since none of the tokens that would fit is trained on.
    Untrained,  ///< The record is dropped, since none of its tokens is trained on.
  };

  Outcome outcome = Outcome::Untrained;
  Span kept;            ///< It ends with a token that is trained on, since nothing after the last of those matters.
  int64_t trained = 0;  ///< The targets in `kept`.
  int64_t needed = 0;   ///< The `seq_len` at which the record is whole.

  static Fit of(Span record, int64_t seq_len, MaskReader& mask);
};

/// Writes the list of each sample's records to `output`, in memory that does not grow with them. The list is a file of
/// tokens whose own records are the samples.
void pack(const Records& records, int64_t seq_len, const std::filesystem::path& output);

/// The file that `pack` wrote. Copies are cheap, and any thread may read.
class Packing {
 public:
  explicit Packing(const std::filesystem::path& file);

  int64_t samples() const { return file_->records ? file_->records->size() : 0; }
  /// The records of a sample, or the parts that it holds of them, in the order of the corpus.
  std::vector<Span> records_of(int64_t sample) const;

 private:
  std::shared_ptr<const TokenFile> file_;
};

}  // namespace braid::data
