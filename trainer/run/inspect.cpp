#include "job/hub_inputs.h"
#include "plan/plan.h"
#include "run/commands.h"
#include "run/data_summary.h"
#include "run/progress.h"
#include "support/console.h"
#include "support/counted.h"
#include "support/progress_bar.h"

#include <unistd.h>

#include <algorithm>

namespace braid::train {
namespace {

constexpr std::string_view kOpening = "⟦";
constexpr std::string_view kClosing = "⟧";

/// Prints the tokens of one segment, with those that are trained on between `kOpening` and `kClosing`. Without a
/// tokenizer, it prints their numbers.
class SegmentPrinter {
 public:
  explicit SegmentPrinter(const std::optional<Tokenizer>& tokenizer) {
    if (tokenizer) stream_.emplace(*tokenizer);
  }

  void add(int64_t token, bool is_trained) {
    if (is_trained != in_trained_) print_run();
    in_trained_ = is_trained;
    run_ += stream_ ? stream_->add(token) : fmt::format(" {}", token);
  }

  void finish() {
    if (stream_) run_ += stream_->finish();
    print_run();
    detail::write_output("\n");
  }

 private:
  void print_run() {
    const std::string text = detail::printable(std::exchange(run_, {}));
    detail::write_output(in_trained_ ? detail::styled(STDOUT_FILENO, detail::Style::Green,
                                                      fmt::format("{}{}{}", kOpening, text, kClosing))
                                     : text);
  }

  std::optional<DecodeStream> stream_;
  std::string run_;
  bool in_trained_ = false;
};

void print_heading(const std::string& text) {
  detail::write_output(detail::styled(STDOUT_FILENO, detail::Style::Bold, text) + "\n");
}

/// A token is trained on if it is the target of the token before it.
void print_segment(const data::Sample& sample, data::Span segment, const std::optional<Tokenizer>& tokenizer) {
  const auto has_target = [&](int64_t input) { return sample.targets[input] != data::Sample::kNoTarget; };
  SegmentPrinter printer(tokenizer);
  for (int64_t i = segment.begin; i < segment.end; ++i)
    printer.add(sample.inputs[i], i > segment.begin && has_target(i - 1));
  if (has_target(segment.end - 1)) printer.add(sample.targets[segment.end - 1], /*is_trained=*/true);
  printer.finish();
}

void print_sample(int64_t number, const data::Sample& sample, const std::optional<Tokenizer>& tokenizer) {
  const int64_t length = std::ssize(sample.inputs) - sample.padding;
  std::vector<data::Span> segments = {{0, length}};
  for (int64_t i = 1; i < length && !sample.positions.empty(); ++i) {
    if (sample.positions[i] != 0) continue;
    segments.back().end = i;
    segments.push_back({i, length});
  }
  print_heading(fmt::format("=== sample {}: {}, {} trained on, {} of padding", number, detail::counted(length, "token"),
                            std::ssize(sample.targets) - std::ranges::count(sample.targets, data::Sample::kNoTarget),
                            sample.padding));
  for (int64_t record = 0; const data::Span& segment : segments) {
    if (!sample.positions.empty())
      print_heading(
          fmt::format("--- record {} of {}: positions 0 to {}", ++record, segments.size(), segment.size() - 1));
    print_segment(sample, segment, tokenizer);
  }
  detail::write_output("\n");
}

}  // namespace

void inspect(const Config& config, int64_t samples) {
  const Config inputs = without_planned_layout(with_hub_inputs(config, Purpose::Start));
  BorrowedCache borrowed;  // It is not committed, so it leaves job.output as it was.
  borrowed.borrow(config.job.output);
  if (!borrowed.folder) borrowed.borrow_for_reading(config.job.output);
  const Job job = Job::open(inputs, borrowed.cache.value());
  const Corpus& corpus = job.corpus;
  std::optional<Tokenizer> tokenizer;
  if (samples > 0 && corpus.tokenizer.contains(kTokenizerFile)) tokenizer.emplace(corpus.tokenizer);

  if (samples > 0) detail::say("The model is trained to predict the tokens between {} and {}.\n\n", kOpening, kClosing);
  for (int64_t cursor = 0; cursor < std::min(samples, corpus.training.per_epoch()); ++cursor)
    print_sample(cursor + 1, corpus.training.read(cursor), tokenizer);
  std::string lines = summary_of_inputs(job);
  for (const ValidationSet& set : corpus.validation) {
    lines += fmt::format("\nvalidation{}\n{}", set.name.empty() ? "" : " " + set.name,
                         describe_records(set.counts, set.samples, config.training.seq_len));
  }
  print_summary(job, lines);
}

}  // namespace braid::train
