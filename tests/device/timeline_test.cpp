// What overlaps in a steady step, and what the host waits for.

#include <braid/comm/gpu_timeline.h>
#include <braid/schedule/generators.h>
#include <braid/schedule/passes.h>

#include "run/trainer.h"
#include "tests/composition/fixture.h"
#include "tests/mock/ranks.h"
#include "tests/train/job_folder.h"

namespace braid::test {
namespace {

/// Builds a rank's model, and returns the function that takes one step.
using Program = std::function<std::function<void()>(const Group&)>;

Program trainer_of(const train::Job& job) {
  return [&job](const Group& world) {
    const auto trainer = std::make_shared<train::Trainer>(job, world);
    trainer->start();
    return [trainer] { trainer->step(); };
  };
}

/// Returns each rank's timeline of a steady step, in which its host has run up to its first wait for the GPU while
/// the hosts of all other ranks stood still.
std::vector<mock::Timeline> steady_steps(int64_t ranks, const Program& program) {
  std::vector<mock::Timeline> timelines(ranks);
  on_mock(ranks, [&](const Group& world) {
    const auto step = program(world);
    for (int i = 0; i < 2; ++i) step();
    for (int leader = 0; leader < ranks; ++leader) {
      mock::take_timeline(world.rank());
      world.barrier().wait();
      if (world.rank() != leader) {
        ASSERT_TRUE(mock::host_comes_to_a_wait(leader, std::chrono::seconds(30)))
            << "rank " << leader << " waits for a host";
      }
      step();
      world.barrier().wait();
      if (world.rank() == leader) timelines[leader] = mock::take_timeline(leader);
    }
  });
  return timelines;
}

void expect_one_wait_behind_all_collectives(const std::vector<mock::Timeline>& timelines) {
  for (const auto& [launches, host_waits] : timelines) {
    ASSERT_EQ(host_waits.size(), 1);
    for (size_t i = host_waits[0]; i < launches.size(); ++i) EXPECT_FALSE(launches[i].name.starts_with("nccl::"));
  }
}

struct Overlap {
  int all = 0;
  int exposed = 0;  ///< Those beside which no matrix product can run.
};

Overlap overlap_of(const mock::Timeline& timeline, const std::string& name) {
  Overlap overlap;
  for (const mock::Launch& launch : timeline.launches) {
    if (launch.name != name) continue;
    const auto hides = [&](const mock::Launch& other) { return other.name.ends_with("mm") && other.overlaps(launch); };
    ++overlap.all;
    if (std::ranges::none_of(timeline.launches, hides)) ++overlap.exposed;
  }
  return overlap;
}

TEST(SteadyStep, TheTrainersHostWaitsOnceAndForNoOtherHost) {
  for (const auto& [options, model] : std::vector<std::pair<std::string, const char*>>{
           {"--training.dtype bfloat16 --training.recompute full", JobFolder::kGpt2},
           {"--parallel.pp 2 --training.dtype bfloat16 --data.path pairs.jsonl", JobFolder::kLlama},
           {"--parallel.dp_replicate 2 --model.tie_embeddings true", JobFolder::kLlama},
           {"--parallel.pp 2 --parallel.dp_shard 2 --training.dtype bfloat16 --training.recompute full "
            "--model.expert_ffn 8",
            JobFolder::kRouted},
           {"--parallel.dp_replicate 2 --parallel.dp_shard 2 --training.recompute selective", JobFolder::kLlama},
           {"--parallel.pp 2 --parallel.tp 2 --parallel.sequence_parallel true", JobFolder::kGpt2},
           {"--parallel.pp 2 --parallel.dp_shard 2 --parallel.schedule ZBVZeroBubble", JobFolder::kLlama}}) {
    SCOPED_TRACE(options);
    const TestJob job("--model.layers 2 --training.global_batch 4 --training.microbatch 1 " + options, model);
    expect_one_wait_behind_all_collectives(steady_steps(job.config.ranks(), trainer_of(job)));
  }
}

TEST(SteadyStep, NorDoesThatOfAProgramWithFsdpOrAMeanCrossEntropy) {
  const auto cross_entropy = [](const Tensors& outputs, const Tensors& targets) {
    return at::cross_entropy_loss(outputs[0], targets[0]);
  };
  for (const bool pipelined : {false, true}) {
    const auto program = [&](const Group& world) -> std::function<void()> {
      const Layers layers = tied_model(2);
      const auto pipeline = std::make_shared<Pipeline>(balance(layers, pipelined ? 2 : 1), "1F1B", 2,
                                                       pipelined ? world : Group(), cross_entropy);
      to_device(pipeline->layers(), world.device());
      if (!pipelined) fully_shard(layers, world);
      const auto optimizer = std::make_shared<AdamW>(pipeline->parameters(), AdamWOptions());
      const Batch batch{{random({4, kWidth}, 0).to(world.device())}, {at::arange(4).to(world.device())}};
      return [=] {
        if (pipelined) {
          pipeline->step(batch, {.static_graph = true});
        } else {
          cross_entropy(forward(layers, batch.inputs), batch.targets).backward();
        }
        clip_gradient_norm(pipeline->parameters(), 1, world);
        optimizer->step();
        optimizer->zero_grad();
      };
    };
    expect_one_wait_behind_all_collectives(steady_steps(2, program));
  }
}

TEST(Overlap, FsdpGathersAndReducesBesideOtherLayers) {
  const TestJob job("--parallel.dp_shard 2 --model.layers 4 --training.global_batch 2");
  for (const mock::Timeline& timeline : steady_steps(2, trainer_of(job))) {
    // Seven units are gathered in each pass. Nothing comes before a pass's first unit, and only the embedding, which
    // has no product, comes before the first block in forward and after it in backward.
    const Overlap gathers = overlap_of(timeline, "nccl::all_gather");
    EXPECT_EQ(gathers.all, 14);
    EXPECT_EQ(gathers.exposed, 3);
    const Overlap reductions = overlap_of(timeline, "nccl::reduce_scatter");
    EXPECT_EQ(reductions.all, 7);
    EXPECT_EQ(reductions.exposed, 2);
  }
}

TEST(Overlap, DdpReducesEachBucketButTheLastBesideBackward) {
  const auto program = [](const Group& world) {
    MlpStack net(4);
    net->to(world.device());
    const auto model =
        std::make_shared<DataParallel<MlpStackImpl>>(net, world, DataParallelOptions{.bucket_bytes = 1300});
    return [=, input = random({4, kWidth}, 0).to(world.device())] {
      input.cpu();
      (*model)(input).sum().backward();
    };
  };
  for (const mock::Timeline& timeline : steady_steps(2, program)) {
    const Overlap buckets = overlap_of(timeline, "nccl::all_reduce");
    EXPECT_EQ(buckets.all, 4);
    EXPECT_EQ(buckets.exposed, 1);
  }
}

TEST(Overlap, TheNextBatchIsUploadedBesideThisStep) {
  const TestJob job("--model.layers 1 --training.microbatch 6");
  const Overlap uploads = overlap_of(steady_steps(1, trainer_of(job))[0], "upload");
  EXPECT_EQ(uploads.all, 4) << "the tokens and the targets of two microbatches";
  EXPECT_EQ(uploads.exposed, 0);
}

TEST(GpuTimelines, ShowWhenTheGpuRanWhatTheHostEnqueuedEarlier) {
  on_mock(2, [](const Group& world) {
    const at::Tensor values = at::ones({4}, world.device());
    world.all_reduce(values).wait();
    values.mul_(2).cpu();
    mock::take_timeline(world.rank());
    world.barrier().wait();
    // Rank 0's collective cannot end, nor what follows it begin, until its host has enqueued both and waits.
    ASSERT_TRUE(world.rank() == 0 || mock::host_comes_to_a_wait(0, std::chrono::seconds(30)));

    Timeline::of_this_thread().start_tracing();
    GpuTimeline gpu(world.device());
    world.all_reduce(values).wait();
    {
      const Timeline::Scope span(Timeline::Kind::Compute, "doubling");
      values.mul_(2);
    }
    const Timeline::Span on_host = Timeline::of_this_thread().stop_tracing().back();
    const std::vector<GpuTimeline::Spans> streams = gpu.stop();
    if (world.rank() == 1) return;

    ASSERT_EQ(streams.size(), 2);
    ASSERT_EQ(streams[1].size(), 1);
    const Timeline::Span& collective = streams[1][0];
    const auto waiting = std::ranges::find(streams[0], Timeline::Kind::Waiting, &Timeline::Span::kind);
    ASSERT_NE(waiting, streams[0].end());
    EXPECT_THAT(collective.name, ::testing::HasSubstr("all_reduce"));
    EXPECT_GT(collective.end, on_host.end);
    EXPECT_GE(waiting->end, collective.end);
    EXPECT_EQ(streams[0].back().name, "doubling");
    EXPECT_GE(streams[0].back().start, waiting->end);
  });
}

constexpr schedule::Shape kShape{.ranks = 4, .microbatches = 8};

/// A pipeline of small MLPs by that schedule. Its first step sends shapes, and the later ones do not.
Program pipeline_of(const std::string& name) {
  return [=](const Group& world) {
    const schedule::Schedule schedule = schedule::generate(name, kShape);
    const auto pipeline = std::make_shared<Pipeline>(balance(MlpStack(8)->as_layers(), schedule.stages()), schedule,
                                                     world, squared_error);
    to_device(pipeline->layers(), world.device());
    const at::Tensor values = random({8, kWidth}, 0).to(world.device());
    return [=] { pipeline->step({{values}, {values}}, {.static_graph = true}).loss.cpu(); };
  };
}

/// The receives whose tensors the rank's next compute action needs, so that the rank has nothing else to do meanwhile.
int receives_needed_at_once(const std::vector<schedule::Action>& actions) {
  using enum schedule::Kind;
  int count = 0;
  for (auto action = actions.begin(); action != actions.end(); ++action) {
    if (action->kind != RecvForward && action->kind != RecvBackward) continue;
    const auto next = std::ranges::find_if(action, actions.end(), schedule::is_compute, &schedule::Action::kind);
    if (next->stage == action->stage && next->microbatch == action->microbatch &&
        (next->kind == Forward) == (action->kind == RecvForward))
      ++count;
  }
  return count;
}

TEST(Overlap, APipelineTransfersBesideItsOtherActions) {
  for (const std::string& name : schedule::names()) {
    SCOPED_TRACE(name);
    const auto lists = schedule::compile(schedule::generate(name, kShape)).ranks;
    const auto timelines = steady_steps(kShape.ranks, pipeline_of(name));
    for (int rank = 0; rank < kShape.ranks; ++rank) {
      const Overlap receives = overlap_of(timelines[rank], "nccl::recv");
      EXPECT_EQ(receives.exposed, receives_needed_at_once(lists[rank]));
      EXPECT_LT(receives.exposed, receives.all);
      EXPECT_LE(overlap_of(timelines[rank], "nccl::send").exposed, 2) << "those behind the last action of a pass";
    }
  }
}

TEST(Deadlocks, NoScheduleHasOneEvenIfEveryLaunchWaitsForAnIdleGpu) {
  for (const std::string& name : schedule::names()) {
    SCOPED_TRACE(name);
    on_mock(kShape.ranks,
            [&](const Group& world) {
              const auto step = pipeline_of(name)(world);
              for (int i = 0; i < 2; ++i) step();
            },
            {.every_launch_blocks = true});
  }
}

TEST(Deadlocks, NorHasAnyScheduleWithTheOtherAxes) {
  for (const std::string& name : schedule::names()) {
    for (const char* data_axis : {"dp_shard", "dp_replicate"}) {
      SCOPED_TRACE(name + " " + data_axis);
      const TestJob job(
          fmt::format("--model.layers 2 --model.tie_embeddings true --training.global_batch 8 --parallel.pp 2 "
                      "--parallel.tp 2 --parallel.{} 2 --parallel.schedule {}",
                      data_axis, name));
      on_mock(8, [&](const Group& world) { trainer_of(job)(world)(); }, {.every_launch_blocks = true});
    }
  }
}

}  // namespace
}  // namespace braid::test
