#include <braid/data_parallel/gradient_hooks.h>
#include <braid/error.h>

#include "support/random.h"
#include "torch_internals/tensor.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <memory>
#include <unordered_map>

namespace braid {
namespace {

Future all_reduce_as(at::ScalarType dtype, const GradientBucket& bucket) {
  const at::Tensor small = bucket.flat.to(dtype);
  return bucket.group.all_reduce(small, Reduce::Mean).then([flat = bucket.flat, small] { flat.copy_(small); });
}

// A rank's gradient is read as a matrix, a row for each index of its first dimension, and added to what earlier steps
// left unsent: call the sum M. With Q from the last step, P is an orthonormal basis of mean(M Q), and then Q becomes
// mean(M' P). Every rank takes P Q' as the mean of the gradients, and keeps M - P Q' for the next step.
class LowRank {
 public:
  LowRank(const at::Tensor& gradient, int64_t rank, uint64_t seed) {
    const auto options = gradient.options().dtype(at::promote_types(gradient.scalar_type(), at::kFloat));
    unsent_ = at::zeros(gradient.sizes(), options).flatten(1);
    guess_ = at::randn({unsent_.size(1), rank}, at::make_generator<at::CPUGeneratorImpl>(seed), at::kFloat).to(options);
    p_ = at::empty({unsent_.size(0), rank}, options);
    q_ = at::empty_like(guess_);
  }

  // The first two return the factor to average.
  at::Tensor left_factor(const at::Tensor& gradient) {
    gradient_ = gradient;
    unsent_.view_as(gradient).add_(gradient);
    return at::mm_out(p_, unsent_, guess_);
  }

  at::Tensor right_factor() {
    p_.copy_(std::get<0>(at::linalg_qr(p_)));
    return at::mm_out(q_, unsent_.t(), p_);
  }

  void write_mean() {
    at::Tensor mean = at::empty_like(unsent_);
    at::mm_out(mean, p_, q_.t());
    gradient_.copy_(mean.view_as(gradient_));
    // A gradient of zeros, or one that overflowed, must not spoil the steps after it.
    unsent_.sub_(mean).nan_to_num_(0, 0, 0);
    const at::Tensor lengths = q_.norm(2, {0}, /*keepdim=*/true);
    guess_ = at::where(lengths.isfinite() & (lengths > 0), q_ / lengths, guess_);
  }

 private:
  at::Tensor gradient_;
  at::Tensor unsent_;
  at::Tensor guess_;
  at::Tensor p_;
  at::Tensor q_;
};

bool worth_compressing(const at::Tensor& gradient, const PowerSgdOptions& options) {
  if (gradient.dim() < 2 || gradient.numel() == 0) return false;
  const int64_t sides = gradient.size(0) + (gradient.numel() / gradient.size(0));
  return options.min_compression * static_cast<double>(options.rank * sides) <= static_cast<double>(gradient.numel());
}

}  // namespace

Future all_reduce_hook(const GradientBucket& bucket) { return bucket.group.all_reduce(bucket.flat, Reduce::Mean); }

Future fp16_hook(const GradientBucket& bucket) { return all_reduce_as(at::kHalf, bucket); }

Future bf16_hook(const GradientBucket& bucket) { return all_reduce_as(at::kBFloat16, bucket); }

GradientHook power_sgd_hook(const PowerSgdOptions& options) {
  if (options.rank < 1 || options.start_step < 0 || !(options.min_compression >= 1)) {
    throw UsageError("PowerSGD needs rank >= 1, start_step >= 0 and min_compression >= 1, but has {}, {} and {}",
                     options.rank, options.start_step, options.min_compression);
  }
  using Matrices = std::unordered_map<detail::TensorId, std::shared_ptr<LowRank>>;
  return [options, matrices = Matrices()](const GradientBucket& bucket) mutable {
    if (bucket.step < options.start_step) return all_reduce_hook(bucket);

    Tensors first_round;
    std::vector<std::shared_ptr<LowRank>> compressed;
    for (size_t i = 0; i < bucket.gradients.size(); ++i) {
      const at::Tensor& gradient = bucket.gradients[i];
      if (!worth_compressing(gradient, options)) {
        first_round.push_back(gradient);
        continue;
      }
      std::shared_ptr<LowRank>& matrix = matrices[detail::id_of(bucket.parameters[i].tensor())];
      if (!matrix) {
        const uint64_t seed = detail::random_key(options.seed, bucket.parameters[i].name());
        matrix = std::make_shared<LowRank>(gradient, options.rank, seed);
      }
      first_round.push_back(matrix->left_factor(gradient));
      compressed.push_back(matrix);
    }
    if (compressed.empty()) return all_reduce_hook(bucket);

    return bucket.group.all_reduce(first_round, Reduce::Mean).then([group = bucket.group, compressed] {
      Tensors second_round;
      for (const auto& matrix : compressed) second_round.push_back(matrix->right_factor());
      group.all_reduce(second_round, Reduce::Mean).wait();
      for (const auto& matrix : compressed) matrix->write_mean();
    });
  };
}

}  // namespace braid
