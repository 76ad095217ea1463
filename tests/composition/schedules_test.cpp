// Every schedule with each front end and each kind of data parallelism. The trainer's tests do the same for Llama.

#include <braid/comm/counter.h>
#include <braid/comm/mesh.h>
#include <braid/data_parallel/data_parallel.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/nn/recompute.h>
#include <braid/pipeline/pipeline.h>
#include <braid/pipeline/tracer.h>
#include <braid/schedule/generators.h>

#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"
#include "tests/helpers/unet.h"

namespace braid::test {
namespace {

constexpr int kMicrobatches = 5;

at::Tensor squared_error(const Tensors& outputs, const Tensors& targets) {
  return at::mse_loss(outputs[0], targets[0]);
}

// Samples have this shape, and the model has eight layers.
struct Mlps {
  static MlpStack make() { return MlpStack(8); }
  static std::vector<int64_t> shape(int64_t samples, int step) { return {samples, 2 + step, MlpStackImpl::kDim}; }
};
struct UNets {
  static UNet make() { return UNet(4); }
  static std::vector<int64_t> shape(int64_t samples, int step) { return {samples, UNetImpl::kChannels, 17 + step, 16}; }
};

template <typename Family>
Batch batch_for(int step, int replica) {
  const std::vector<int64_t> shape = Family::shape(11, step);
  const uint64_t seed = (100 * step) + (2 * replica);
  return {{random(shape, seed)}, {random(shape, seed + 1)}};
}

template <typename Family, typename Model>
Stages cut_into(int stages, const Model& model, bool with_tracer) {
  Stages manual = balance(model->as_layers(), stages);
  if (!with_tracer) return manual;
  std::vector<std::string> points;
  for (size_t i = 1; i < manual.size(); ++i) points.push_back(manual[i].front().name());
  return trace(model, {at::empty(Family::shape(2, 0))}, points);
}

// Three steps beside the unsplit model, which runs the same microbatches of all `replicas`.
template <typename Family>
void expect_training_like_one_process(Pipeline& pipeline, const Group& stages, const Group& replicas) {
  auto reference = Family::make();
  for (int step = 0; step < 3; ++step) {
    pipeline.step(batch_for<Family>(step, replicas.rank()));
    for (int replica = 0; replica < replicas.size(); ++replica) {
      const Batch batch = batch_for<Family>(step, replica);
      for (const Batch& part : split_batch(batch, kMicrobatches)) {
        const double share = static_cast<double>(part.inputs[0].size(0)) / batch.inputs[0].size(0) / replicas.size();
        (share * squared_error({reference->forward(part.inputs[0])}, part.targets)).backward();
      }
    }
    expect_gradients(pipeline.parameters(), parameters(*reference), stages);
    descend(pipeline.parameters(), 0.002);
    descend(parameters(*reference), 0.002);
  }
  if (replicas.size() > 1) return;
  for (const Layer& layer : pipeline.layers()) {
    for (const auto& buffer : layer.module().named_buffers()) {
      const std::string name = layer.prefix().empty() ? buffer.key() : layer.prefix() + "." + buffer.key();
      EXPECT_TRUE(close(buffer.value(), reference->named_buffers()[name])) << name;
    }
  }
}

class EverySchedule : public ::testing::TestWithParam<std::tuple<std::string, bool>> {
 protected:
  template <typename Family>
  static Pipeline make_pipeline(const Group& group) {
    const auto& [name, with_tracer] = GetParam();
    const schedule::Schedule plan = schedule::generate(name, {.ranks = group.size(), .microbatches = kMicrobatches});
    return Pipeline(cut_into<Family>(plan.stages(), Family::make(), with_tracer), plan, group, squared_error);
  }

  template <typename Family>
  static void expect_parity_on_two_to_four_ranks() {
    for (int ranks = 2; ranks <= 4; ++ranks) {
      SCOPED_TRACE(fmt::format("{} ranks", ranks));
      on_ranks(ranks, [](const Group& world) {
        Pipeline pipeline = make_pipeline<Family>(world);
        expect_training_like_one_process<Family>(pipeline, world, Group());
      });
    }
  }
};

TEST_P(EverySchedule, TrainsAStackOfMlps) { expect_parity_on_two_to_four_ranks<Mlps>(); }

TEST_P(EverySchedule, TrainsAUNetWithSkipsAndBatchNorm) { expect_parity_on_two_to_four_ranks<UNets>(); }

TEST_P(EverySchedule, ComposesWithDataParallel) {
  on_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"pp", 2}, {"dp", 2}});
    Pipeline pipeline = make_pipeline<Mlps>(mesh["pp"]);
    const DataParallel replicas(pipeline.layers(), mesh["dp"]);
    expect_training_like_one_process<Mlps>(pipeline, mesh["pp"], mesh["dp"]);
  });
}

TEST_P(EverySchedule, ComposesWithShardingAndReducesOnceAStep) {
  for (const int replicate : {1, 2}) {
    on_ranks(4 * replicate, [replicate](const Group& world) {
      const Mesh mesh(world, {{"pp", 2}, {"replicate", replicate}, {"shard", 2}});
      Pipeline pipeline = make_pipeline<Mlps>(mesh["pp"]);
      fully_shard(pipeline.layers(), {mesh["replicate"], mesh["shard"]});
      expect_training_like_one_process<Mlps>(pipeline, mesh["pp"], mesh[{"replicate", "shard"}]);

      const CommCounter counter;
      pipeline.step(batch_for<Mlps>(0, 0));
      const auto units = std::ssize(pipeline.layers());
      EXPECT_EQ(counter.count("shard", Operation::AllGather), units);
      EXPECT_EQ(counter.count("shard", Operation::ReduceScatter), units);
      EXPECT_EQ(counter.count("replicate", Operation::AllReduce), replicate > 1 ? units : 0);
    });
  }
}

TEST_P(EverySchedule, RecomputesOnceEvenWithLeastMemorySharding) {
  on_ranks(4, [](const Group& world) {
    const Mesh mesh(world, {{"pp", 2}, {"dp", 2}});
    Pipeline pipeline = make_pipeline<Mlps>(mesh["pp"]);
    int64_t forwards = 0;
    for (Layer layer : pipeline.layers()) {
      layer.wrap([&](const auto& inner) { return [&, inner](Tensors x) { return ++forwards, inner(std::move(x)); }; });
    }
    recompute(pipeline.layers());
    fully_shard(pipeline.layers(), mesh["dp"], {.reshard_after_forward = true, .accumulation = Accumulation::Reduced});
    expect_training_like_one_process<Mlps>(pipeline, mesh["pp"], mesh["dp"]);
    EXPECT_EQ(forwards, 2 * 3 * kMicrobatches * std::ssize(pipeline.layers()));
  });
}

std::string schedule_and_front_end(const ::testing::TestParamInfo<std::tuple<std::string, bool>>& test) {
  std::string name = std::get<0>(test.param) + (std::get<1>(test.param) ? "Traced" : "Manual");
  std::erase(name, '-');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Composition, EverySchedule,
                         ::testing::Combine(::testing::ValuesIn(schedule::names()), ::testing::Bool()),
                         schedule_and_front_end);

}  // namespace
}  // namespace braid::test
