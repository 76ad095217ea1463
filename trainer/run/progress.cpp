#include "run/progress.h"

#include "run/data_summary.h"
#include "support/console.h"
#include "support/counted.h"
#include "support/progress_bar.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace braid::train {
namespace {

/// "812", "7.87M".
std::string short_count(double count) {
  if (count < 1e4) return fmt::format("{:.0f}", count);
  if (count < 999.5e3) return fmt::format("{:.3g}k", count / 1e3);
  if (count < 999.5e6) return fmt::format("{:.3g}M", count / 1e6);
  return fmt::format("{:.4g}B", count / 1e9);
}

/// "7.87M parameters", and for a model with experts how many of those a token uses.
std::string describe_parameters(const Model& model) {
  std::string all = short_count(model.parameter_count) + " parameters";
  if (!model.decoder.experts) return all;
  double routed = 0;
  for (const LayerKind& kind : model.layer_kinds)
    routed += static_cast<double>(kind.layers.size()) * kind.cost({}).expert_parameters;
  const Routing& routing = model.decoder.experts->routing;
  const double idle =
      routed / static_cast<double>(routing.experts) * static_cast<double>(routing.experts - routing.active);
  return fmt::format("{}, {} active", all, short_count(model.parameter_count - idle));
}

std::string describe_balance(const Metrics& metrics) {
  if (metrics.routed_blocks.empty() || !metrics.has_targets()) return "";
  return fmt::format("balance {:.3f}  load {:.1f}x  ", metrics.balance_loss(), metrics.max_expert_load());
}

std::string describe_validation(const Corpus& corpus) {
  std::vector<std::string> sets;
  for (const ValidationSet& set : corpus.validation) {
    sets.push_back(fmt::format("{} of {}{}", set.taken, detail::counted(set.samples.per_epoch(), "sample"),
                               set.name.empty() ? "" : " of " + set.name));
  }
  return fmt::to_string(fmt::join(sets, ", "));
}

/// A line for each source of data.weights, with the epochs that it will have had after the run's last step.
std::string describe_sources(const Job& job) {
  const data::Mixture& mixture = job.corpus.training;
  const auto& training = job.config.training;
  const Resumption start = job.resumption.value_or(Resumption());
  const std::vector<int64_t> taken = mixture.order().taken_before(
      start.cursor + (std::max<int64_t>(training.steps - start.step, 0) * training.global_batch));
  std::string lines;
  for (size_t source = 0; source < job.config.data.weights.size(); ++source) {
    const data::Samples& samples = mixture.sources()[source];
    lines += fmt::format("source  {:.3g}% from {}: {} tokens, {:.2f} epochs\n", 100 * mixture.order().share(source),
                         job.config.data.path[source].string(), short_count(static_cast<double>(samples.token_count())),
                         static_cast<double>(taken[source]) / static_cast<double>(samples.per_epoch()));
  }
  return lines;
}

std::string describe_devices(const Config& config) {
  if (!config.on_gpus()) return fmt::format("cpu, {} a rank", detail::counted(at::get_num_threads(), "thread"));
  const std::vector<std::string>& names = config.gpus.names;
  std::string text = "cuda";
  for (const std::string& name : std::set(names.begin(), names.end()))
    text += fmt::format(", {} x {}", std::ranges::count(names, name), name);
  return text + (config.optimizer.offload ? "; the optimiser runs on the host" : "");
}

}  // namespace

void print_summary(const Job& job, std::string_view lines) {
  for (const std::string& notice : job.notices()) detail::write_notice(notice);
  for (size_t end = lines.find('\n'); end != std::string_view::npos;
       lines.remove_prefix(end + 1), end = lines.find('\n')) {
    const std::string line = detail::printable(lines.substr(0, end + 1));
    const size_t label = line.find_first_of(" \n");
    detail::write_output(detail::styled(STDOUT_FILENO, detail::Style::Bold, line.substr(0, label)) +
                         line.substr(label));
  }
}

std::string summary_of_inputs(const Job& job) {
  const auto& training = job.config.training;
  const data::Mixture& samples = job.corpus.training;
  const double epochs = training.epochs > 0 ? training.epochs
                                            : static_cast<double>(training.steps * training.global_batch) /
                                                  static_cast<double>(samples.per_epoch());
  return fmt::format(
      "model   {}; {}\n"
      "data    {} {} in {}; {:.2f} epochs{}{}\n{}{}",
      job.model.description, describe_parameters(job.model), short_count(static_cast<double>(samples.token_count())),
      job.corpus.tokenizer == byte_tokenizer_files() ? "bytes" : "tokens",
      detail::counted(static_cast<int64_t>(job.corpus.files), "file"), epochs,
      training.epochs > 0 ? " in " + detail::counted(training.steps, "step") : "",
      job.corpus.validation.empty() ? "" : "; validates on " + describe_validation(job.corpus), describe_sources(job),
      describe_records(job.corpus.counts, samples, training.seq_len));
}

std::string summary(const Job& job, const Group& world) {
  const auto& training = job.config.training;
  return fmt::format(
      "{}"
      "layout  {}\n"
      "device  {}{}\n"
      "batch   {} x {} tokens, in {} of up to {} on each rank; {}{}\n",
      summary_of_inputs(job), job.layout.describe(), describe_devices(job.config),
      world.size() > 1 ? fmt::format("; {}", to_string(world.backend())) : "", training.global_batch, training.seq_len,
      detail::counted(job.layout.microbatches, "microbatch", "es"), job.layout.microbatch, training.dtype,
      training.reproducible ? ", reproducible" : "");
}

std::string summary_of_evaluation(const Job& job, const Config::Path& weights) {
  return fmt::format("model   {}; {}\nweights {}\ndata    {}, each of {} tokens{}\nlayout  {}; {}\n",
                     job.model.description, describe_parameters(job.model), weights.string(),
                     describe_validation(job.corpus), job.config.training.seq_len,
                     job.corpus.record.packed ? ", with data.packing = records" : "", job.layout.describe(),
                     job.config.training.dtype);
}

void print_validation(const ValidationLosses& losses) {
  for (const auto& [name, loss] : losses)
    detail::say("validation  loss {:7.4f}  perplexity {:.2f}{}\n", loss, std::exp(loss),
                name.empty() ? "" : "  " + name);
}

Progress::Progress(int64_t done, int64_t steps)
    : first_(done + 1), steps_(steps), terminal_(detail::can_rewrite_lines(STDOUT_FILENO)) {}

Progress::~Progress() {
  if (line_open_) detail::write_output("\n");
}

void Progress::note(const std::string& line) {
  detail::write_output(
      fmt::format("{}{}\n", std::exchange(line_open_, false) ? "\r\x1b[K" : "", detail::printable(line)));
}

void Progress::show(const Metrics& metrics) {
  constexpr int64_t kLines = 20;
  constexpr std::chrono::seconds kLongestSilence{30};
  const auto now = Clock::now();
  const auto seconds_since = [now](Clock::time_point then) {
    return std::chrono::duration<double>(now - then).count();
  };
  // The first step also allocates, so the average forgets it at once.
  const double weight = 1 / static_cast<double>(std::clamp<int64_t>(metrics.step - first_, 1, 50));
  step_seconds_ += weight * (seconds_since(std::exchange(last_step_, now)) - step_seconds_);

  const bool last = metrics.step == steps_;
  const bool keep = last || metrics.step == first_ || !metrics.validation.empty() ||
                    metrics.step % std::max<int64_t>(steps_ / kLines, 1) == 0 || now - last_kept_ >= kLongestSilence;
  if (!keep && !terminal_) return;
  if (keep) last_kept_ = now;
  const std::string time =
      last ? "done in " + detail::clock_time(seconds_since(start_))
           : detail::clock_time(step_seconds_ * static_cast<double>(steps_ - metrics.step)) + " left";
  std::string line = fmt::format("step {:>{}}/{}  loss {:>7}  norm {:6.3f}  {}{:6.0f} tokens/s  {}{}", metrics.step,
                                 fmt::formatted_size("{}", steps_), steps_,
                                 metrics.has_targets() ? fmt::format("{:.4f}", metrics.loss) : "none",
                                 metrics.grad_norm, describe_balance(metrics), metrics.tokens_per_second,
                                 metrics.mfu ? fmt::format("MFU {:4.1f}%  ", 100 * *metrics.mfu) : "", time);
  if (!keep)
    line = detail::with_bar(STDOUT_FILENO, line, static_cast<double>(metrics.step) / static_cast<double>(steps_));
  detail::write_output(fmt::format("{}{}{}", line_open_ ? "\r\x1b[K" : "", line, keep ? "\n" : ""));
  print_validation(metrics.validation);
  line_open_ = !keep;
}

}  // namespace braid::train
