#include "data/record_walk.h"

#include "support/progress_bar.h"

#include <algorithm>
#include <utility>

namespace braid::data {

void Records::for_each(std::string_view activity, const std::function<void(Span)>& visit) const {
  constexpr int64_t kBlock = 1 << 18;
  detail::ProgressBar bar(activity, tokens.size());
  for (const Span& span : spans) {
    int64_t begin = span.begin;
    for (int64_t at = span.begin; at < span.end; at += kBlock) {
      for (const int64_t end : tokens.record_ends({at, std::min(at + kBlock, span.end)}, separator))
        visit({std::exchange(begin, end), end});
      bar.show(at);
    }
    if (begin < span.end) visit({begin, span.end});
  }
}

MaskReader::Trained MaskReader::trained_in(Span span) {
  constexpr int64_t kBlock = 1 << 16;
  if (!has_mask_) return {span.size(), span.end};
  Trained trained;
  for (int64_t at = span.begin; at < span.end; ++at) {
    if (at < held_.begin || at >= held_.end) {
      held_ = {at, std::min(at + kBlock, tokens_.size())};
      mask_.resize(held_.size());
      tokens_.read_mask(at, mask_);
    }
    if (mask_[at - held_.begin] != 0) trained = {trained.count + 1, at + 1};
  }
  return trained;
}

}  // namespace braid::data
