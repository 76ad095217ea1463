#pragma once

// The two ways in which validation data is kept out of the training data: whole files, and a share of each file.

#include "data/inputs.h"
#include "data/samples.h"
#include "job/token_set.h"

#include <compare>
#include <set>

namespace braid::train {

/// Identifies a file by its contents, so that a link to it or a copy of it is recognised. The contents of a text are
/// those of `TextStream`, whatever its compression and encoding.
struct Fingerprint {
  std::string start;  ///< The checksum of the first bytes, which tells most files apart.
  std::string whole;

  auto operator<=>(const Fingerprint&) const = default;
};
using Fingerprints = std::set<Fingerprint>;

/// The fingerprints of the inputs that are not empty.
Fingerprints fingerprints_of(const std::vector<data::Input>& inputs, RunCache& cache);

/// Removes the inputs that have one of those fingerprints, and returns them. Only an input that begins as one
/// of them does is read whole.
std::vector<data::Input> extract_matching(std::vector<data::Input>& inputs, const Fingerprints& fingerprints,
                                          RunCache& cache);

/// The inputs of `training` that have the tokens of an input of `validation`, apart from an end token that only one of
/// the two has. Inputs of other lengths are not read, and others only as far as they agree.
std::vector<data::Span> inputs_with_same_tokens(const TokenSet& training, const TokenSet& validation);

/// The spans that cover what either list covers, in order. Spans that only touch stay apart.
std::vector<data::Span> united(std::vector<data::Span> spans, const std::vector<data::Span>& more);

/// The last `fraction` of each input, where `ends` is the number of tokens after each. Consecutive files of one source
/// count as one until their share has `least` tokens, so that a folder of short documents gives whole samples.
std::vector<data::Span> last_share_of_each(const std::vector<data::Input>& inputs, const std::vector<int64_t>& ends,
                                           double fraction, int64_t least);

/// Moves the beginning of each of the `records`' spans back to that of a record, so that no answer is parted from its
/// question, and further until the span has a record that samples of `seq_len` positions keep. A span that would
/// take all the records since the last span is given up.
std::vector<data::Span> of_whole_records(const data::Records& records, int64_t seq_len);

}  // namespace braid::train
