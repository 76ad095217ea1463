#include <braid/checkpoint/checkpoint.h>
#include <braid/comm/counter.h>
#include <braid/comm/mesh.h>
#include <braid/data_parallel/fully_shard.h>
#include <braid/pipeline/pipeline.h>
#include <braid/tensor_parallel/parallelize.h>

#include "support/files.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"
#include "tests/helpers/temp_folder.h"

#include <sys/resource.h>

#include <csignal>
#include <random>

namespace braid::test {
namespace {

namespace fs = std::filesystem;
namespace optim = torch::optim;
using ::testing::ElementsAre;

struct Degrees {
  int pp = 1;
  int replicate = 1;
  int shard = 1;
  int tp = 1;

  int ranks() const { return pp * replicate * shard * tp; }
};

// Three MLPs, and a layer with a scalar, a single row, a frozen parameter and a buffer.
struct Training {
  Training(const Group& world, const Degrees& degrees, uint64_t seed)
      : mesh(world,
             {{"pp", degrees.pp}, {"replicate", degrees.replicate}, {"shard", degrees.shard}, {"tp", degrees.tp}}),
        pipeline(balance(make_layers(mesh["tp"], seed), degrees.pp), "1F1B", 2, mesh["pp"],
                 [](const Tensors& y, const Tensors& /*targets*/) { return y[0].square().mean(); }) {
    fully_shard(pipeline.layers(), {mesh["replicate"], mesh["shard"]});
  }

  static Layers make_layers(const Group& tp, uint64_t seed) {
    const auto odd = std::make_shared<torch::nn::Module>();
    const at::Tensor scalar = odd->register_parameter("scalar", torch::empty({}));
    const at::Tensor row = odd->register_parameter("row", torch::empty({1, MlpStackImpl::kDim}));
    const at::Tensor frozen = odd->register_parameter("frozen", torch::empty({MlpStackImpl::kDim}), false);
    const at::Tensor calls = odd->register_buffer("calls", torch::zeros({}, at::kLong));
    randomize(*odd, seed);
    Layers layers = MlpStack(3, seed)->as_layers();
    layers.emplace_back("odd", Layer::Body(odd, [=](Tensors x) {
                          return Tensors{(x[0] * scalar) + row + (frozen * calls.add_(1).gt(4))};
                        }));
    parallelize(layers, tp, {{"layers.*.up", Colwise()}, {"layers.*.down", Rowwise()}});
    return layers;
  }

  template <typename Optimizer>
  void train(Optimizer& optimizer, int steps) {
    for (const int64_t end = step + steps; step < end; ++step) {
      pipeline.step({{random({4, MlpStackImpl::kDim}, step)}});
      optimizer.step();
      optimizer.zero_grad();
    }
  }

  Mesh mesh;
  Pipeline pipeline;
  int64_t step = 0;
};

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename());
  return names;
}

TEST(Checkpoint, AnyLayoutResumesFromAnyOthers) {
  Training unbroken(Group(), {}, 0);
  AdamW unbroken_optimizer(unbroken.pipeline.parameters(), {});
  const TempFolder folder;
  const std::vector<Degrees> layouts = {{}, {2, 1, 2, 2}, {1, 1, 4, 1}, {1, 2, 1, 3}, {4, 1, 1, 1}, {2, 2, 2, 1}, {}};
  for (size_t i = 0; i < layouts.size(); ++i) {
    SCOPED_TRACE(i);
    unbroken.train(unbroken_optimizer, 2);
    on_ranks(layouts[i].ranks(), [&](const Group& world) {
      Training training(world, layouts[i], /*seed=*/i);
      AdamW optimizer(training.pipeline.parameters(), {});
      Checkpoints checkpoints(folder.path(), world, {.async = i % 2 == 1});
      const State state = State().add(training.pipeline.layers()).add(optimizer).add("step", training.step);
      EXPECT_EQ(checkpoints.resume(state).value_or(0), 2 * i);
      training.train(optimizer, 2);
      expect_values(training.pipeline.parameters(), unbroken.pipeline.parameters(), training.mesh["pp"]);
      checkpoints.save(state, training.step);
      // What is saved in the background is the state at the call.
      training.train(optimizer, 3);
      checkpoints.wait();
    });
  }
  EXPECT_THAT(names_in(folder.path()), ElementsAre("step-12", "step-14"));
}

TEST(Checkpoint, ReplicasAreWrittenOnceAndByAllRanks) {
  const TempFolder folder;
  on_ranks(3, [&](const Group& world) {
    torch::nn::Sequential model;
    for (int i = 0; i < 6; ++i) model->push_back(torch::nn::Linear(100, 100));
    save_checkpoint(State().add(*model), folder / "saved", world);
  });
  for (int rank = 1; rank <= 3; ++rank) {
    const auto bytes = file_size(folder / "saved" / fmt::format("shard-0000{}-model-00001-of-00001.safetensors", rank));
    EXPECT_NEAR(bytes, 2 * 101 * 100 * sizeof(float), 3000);
  }
}

TEST(Checkpoint, OnlyRankZerosTrafficGrowsWithTheNumberOfRanks) {
  // The bytes that each rank sends or receives to save and load a model of which it holds a shard.
  const auto traffic = [](int ranks) {
    const TempFolder folder;
    std::vector<double> bytes(ranks);
    on_ranks(ranks, [&](const Group& world) {
      Layers layers;
      for (int i = 0; i < 8; ++i) layers.emplace_back(fmt::format("layer{}", i), torch::nn::Linear(4, 48));
      fully_shard(layers, {Group(), world});
      const CommCounter counter;
      save_checkpoint(State().add(layers), folder / "saved", world);
      load_checkpoint(State().add(layers), folder / "saved", world);
      bytes[world.rank()] = static_cast<double>(counter.total().bytes);
    });
    return std::pair(bytes[0], *std::max_element(bytes.begin() + 1, bytes.end()));
  };
  const auto [first_of_3, others_of_3] = traffic(3);
  const auto [first_of_12, others_of_12] = traffic(12);
  EXPECT_NEAR(first_of_12 / first_of_3, 4, 0.2);
  EXPECT_NEAR(others_of_12 / others_of_3, 1, 0.05);
}

TEST(Checkpoint, StockOptimisersThatHaveNeverSteppedResumeBitForBit) {
  using Make = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;
  const std::vector<Make> kinds = {
      [](const Tensors& t) {
        return std::make_unique<optim::SGD>(t, optim::SGDOptions(0.001).momentum(0.9).dampening(0.1));
      },
      [](const Tensors& t) { return std::make_unique<optim::Adam>(t, optim::AdamOptions().amsgrad(true)); },
      [](const Tensors& t) { return std::make_unique<optim::AdamW>(t); },
      [](const Tensors& t) { return std::make_unique<optim::Adagrad>(t, optim::AdagradOptions().lr_decay(0.5)); },
      [](const Tensors& t) {
        return std::make_unique<optim::RMSprop>(t, optim::RMSpropOptions(0.001).momentum(0.5).centered(true));
      }};
  for (const Make& make : kinds) {
    const TempFolder folder;
    on_ranks(4, [&](const Group& world) {
      std::vector<Parameters> ends;
      for (const uint64_t seed : {0, 1}) {
        Training training(world, {.pp = 2, .shard = 2}, seed);
        const Parameters own = training.pipeline.parameters();
        const auto optimizer = make(local_tensors(own));
        const State state = State().add(training.pipeline.layers()).add(*optimizer, own).add("step", training.step);
        if (seed == 0) {
          training.train(*optimizer, 2);
          optim::OptimizerOptions& options = optimizer->param_groups()[0].options();
          options.set_lr(options.get_lr() / 3);
        }
        seed == 0 ? save_checkpoint(state, folder / "saved", world) : load_checkpoint(state, folder / "saved", world);
        training.train(*optimizer, 2);
        ends.push_back(own);
      }
      for (size_t i = 0; i < ends[0].size(); ++i)
        EXPECT_TRUE(ends[0][i].local().equal(ends[1][i].local())) << ends[0][i].name();
    });
  }
}

TEST(Checkpoint, ASchedulerResumesAtItsRateAndInItsPeriod) {
  // The rates of two parameter groups in each of 9 steps, with a restart before step `restart`.
  const auto rates = [](int64_t restart) {
    const TempFolder folder;
    std::vector<double> seen;
    for (const int64_t end : {restart, int64_t{9}}) {
      const torch::nn::Linear model(2, 2);
      optim::SGD optimizer(Tensors{model->weight}, 1);
      optimizer.add_param_group({{model->bias}, std::make_unique<optim::SGDOptions>(5)});
      optim::StepLR scheduler(optimizer, 3, 0.1);
      const State state = State().add(optimizer, parameters(*model)).add(scheduler);
      Checkpoints checkpoints(folder.path(), Group());
      for (int64_t step = checkpoints.resume(state).value_or(0); step < end; ++step) {
        scheduler.step();
        for (const auto& group : optimizer.param_groups()) seen.push_back(group.options().get_lr());
      }
      checkpoints.save(state, end);
    }
    return seen;
  };
  const std::vector<double> unbroken = rates(0);
  EXPECT_DOUBLE_EQ(unbroken.back(), 0.05);
  for (int64_t restart = 1; restart < 9; ++restart) EXPECT_EQ(rates(restart), unbroken) << restart;
}

TEST(Checkpoint, AnOptimisersOptionsAreLoadedIfTheyWereSaved) {
  const TempFolder folder;
  const torch::nn::Linear model(2, 2);
  AdamW saved(parameters(*model), {.lr = 0.25, .beta2 = 0.5, .weight_decay = 0});
  const State state = State().add(saved);
  save_checkpoint(state, folder / "with");
  State as_in_0_1;
  for (const auto& [name, entry] : state.entries()) {
    if (!name.ends_with(".options")) as_in_0_1.add(name, entry);
  }
  save_checkpoint(as_in_0_1, folder / "without");

  AdamW loaded(parameters(*model), {.lr = 2});
  load_checkpoint(State().add(loaded), folder / "without");
  EXPECT_EQ(loaded.options().lr, 2);
  load_checkpoint(State().add(loaded), folder / "with");
  const AdamWOptions& options = loaded.options();
  EXPECT_EQ(std::tuple(options.lr, options.beta2, options.weight_decay), std::tuple(0.25, 0.5, 0.0));
}

TEST(Checkpoint, OptionsLoadIntoOtherGroupsOnlyIfEachParameterKeepsItsOwn) {
  const TempFolder folder;
  const torch::nn::Linear model(2, 2);
  const Parameters own = parameters(*model);
  AdamW saved(own, {.weight_decay = 0.5});
  save_checkpoint(State().add(saved), folder / "saved");

  optim::AdamW two_groups(Tensors{model->weight});
  two_groups.add_param_group({{model->bias}, std::make_unique<optim::AdamWOptions>()});
  load_checkpoint(State().add(two_groups, own), folder / "saved");
  std::vector<double> decays;
  for (auto& group : two_groups.param_groups()) {
    decays.push_back(dynamic_cast<optim::AdamWOptions&>(group.options()).weight_decay());
  }
  EXPECT_THAT(decays, ElementsAre(0.5, 0));
  optim::AdamW one_group(local_tensors(own));
  EXPECT_THAT([&] { load_checkpoint(State().add(one_group, own), folder / "saved"); },
              throws("'optimizer.bias.options' and 'optimizer.weight.options' differ"));
}

TEST(Checkpoint, AValueThatDiffersBetweenRanksNeedsANameForEach) {
  const TempFolder folder;
  on_ranks(3, [&](const Group& world) {
    int64_t count = world.rank() / 2;
    std::string text(count, 'a');
    const at::Tensor tensor = at::full({3}, count);
    for (const State& state : {State().add("own", count), State().add("own", text), State().add("own", tensor)}) {
      EXPECT_THAT([&] { save_checkpoint(state, folder / "saved", world); },
                  throws("'own' differs between ranks 0 and 2", "braid::per_rank"));
    }
    const State state = State().add(fmt::format("own.{}", world.rank()), count);
    save_checkpoint(state, folder / "saved", world);
    count = -1;
    load_checkpoint(state, folder / "saved", world);
    EXPECT_EQ(count, world.rank() / 2);
  });
}

TEST(Checkpoint, IsNotSavedBehindAnotherRunsLaterStep) {
  const TempFolder folder;
  on_ranks(2, [&](const Group& world) {
    const State state = State().add("a", at::ones({2}));
    Checkpoints(folder.path(), world).save(state, 100);
    Checkpoints second(folder.path(), world, {.async = true});
    EXPECT_THAT([&] { second.save(state, 10); }, throws("step 10", "step-100", "resume"));
  });
  EXPECT_THAT(names_in(folder.path()), ElementsAre("step-100"));
}

TEST(Checkpoint, ASaveInTheBackgroundOutlastsAMove) {
  const TempFolder folder;
  auto first = std::make_unique<Checkpoints>(folder.path(), Group(), CheckpointOptions{.async = true});
  first->save(State().add("a", at::ones({1 << 20})), 1);
  Checkpoints second = std::move(*first);
  first.reset();
  second.wait();
  EXPECT_THAT(names_in(folder.path()), ElementsAre("step-1"));
}

TEST(Checkpoint, AFailedSaveThatNobodyWaitsForIsPrintedOnce) {
  const TempFolder folder;
  detail::write_file(folder / "file", "");
  ::testing::internal::CaptureStderr();
  on_ranks(2, [&](const Group& world) {
    Checkpoints(folder / "file", world, {.async = true}).save(State().add("a", at::ones({2})), 1);
  });
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              ::testing::MatchesRegex("braid: the last checkpoint was not saved: [^\n]*file/[^\n]*\n"));
}

TEST(Checkpoint, HoldsTheUsersOwnValues) {
  const TempFolder folder;
  int64_t count = INT64_MIN;
  double best = INFINITY;
  std::string note("a\0\xFF", 3);
  std::string empty;
  const at::Tensor flags = (random({3, 5}, 0) > 0).t();
  const State state =
      State().add("count", count).add("best", best).add("note", note).add("empty", empty).add("flags", flags);
  save_checkpoint(state, folder / "a/b/");
  const auto saved = std::tuple(count, best, note, empty);
  count = 0, best = 0, note = "", empty = "full";
  flags.zero_();
  load_checkpoint(state, folder / "a/b");
  EXPECT_EQ(std::tuple(count, best, note, empty), saved);
  EXPECT_TRUE(flags.equal((random({3, 5}, 0) > 0).t()));
}

TEST(Checkpoint, WhatDoesNotMatchIsRefusedOnEveryRankAndChangesNothing) {
  const TempFolder folder;
  save_checkpoint(State().add("a", at::ones({2})).add("b", at::ones({3})), folder / "saved");
  on_ranks(2, [&](const Group& world) {
    const at::Tensor a = at::zeros({2});
    const auto loading = [&](const std::string& name, int64_t size) {
      return [&, name, size] {
        State state = State().add("a", a);
        if (world.rank() == 1 && size > 0) state.add(name, at::zeros({size}));
        load_checkpoint(state, folder / "saved", world);
      };
    };
    EXPECT_THAT(loading("c", 3), throws("lacks 'c'"));
    EXPECT_THAT(loading("b", 4), throws("'b' has shape [3]", "[4] here"));
    EXPECT_THAT(loading("b", 0), throws("holds 'b'", "allow_unread"));
    EXPECT_THAT([&] { load_checkpoint(State().add("a", a.to(at::kByte)), folder / "saved", world); },
                throws("'a' is Float", "Byte here"));
    EXPECT_FALSE(a.any().item<bool>());
    load_checkpoint(State().add("a", a), folder / "saved", world, {.allow_unread = true});
    EXPECT_TRUE(a.all().item<bool>());

    EXPECT_THAT([&] { save_checkpoint(State(), folder / "saved", world); }, throws("exists already"));
    const Layer layer("layer", torch::nn::Linear(4, 4));
    fully_shard(layer, world);
    EXPECT_THAT([&] { save_checkpoint(State().add({layer}), folder / "half"); },
                throws("2 elements of 'layer.bias'", "all ranks"));
  });
}

class Damage : public ::testing::Test {
 protected:
  Damage() {
    on_ranks(2, [this](const Group& world) {
      Checkpoints checkpoints(folder.path(), world);
      for (int64_t step = 1; step <= 2; ++step) {
        const at::Tensor own = at::full({40}, step);
        checkpoints.save(State().add(std::to_string(world.rank()), own), step);
      }
    });
  }

  State state() const { return State().add("0", values[0]).add("1", values[1]); }

  const TempFolder folder;
  const at::Tensor values = at::zeros({2, 40}, at::kLong);
};

TEST_F(Damage, AnyFlippedCutOrMissingByteIsNamedAndPassedOver) {
  std::mt19937 random(5);
  const std::set<std::string> files = names_in(folder / "step-2");
  for (int trial = 0; trial < 300; ++trial) {
    const fs::path file = folder / "step-2" / *std::next(files.begin(), trial % 3);
    const std::string valid = detail::read_file(file);
    std::string bytes = valid;
    const size_t at = random() % bytes.size();
    trial % 5 == 0 ? bytes.resize(at) : static_cast<void>(bytes[at] ^= static_cast<char>(1 << (random() % 8)));
    trial < 3 ? static_cast<void>(remove(file)) : detail::write_file(file, bytes);

    std::string reported;
    EXPECT_EQ(
        Checkpoints(folder.path(), Group()).resume(state(), [&](const auto& damage) { reported += damage.what(); }), 1)
        << file << at;
    EXPECT_THAT(reported, ::testing::HasSubstr(file.string()));
    EXPECT_TRUE(values.eq(1).all().item<bool>());
    detail::write_file(file, valid);
  }
}

TEST_F(Damage, ADamagedOneIsNeverRemovedAndNeverCountsAsKept) {
  remove(folder / "step-2/manifest.json");
  EXPECT_THAT([&] { load_checkpoint(state(), folder / "step-2"); },
              throws<DamagedCheckpoint>("manifest.json' is missing"));
  fs::copy(folder / "step-2", folder / "step-3");
  Checkpoints checkpoints(folder.path(), Group());
  checkpoints.resume(state(), [](const auto& /*damage*/) {});
  checkpoints.save(state(), 3);
  EXPECT_THAT(names_in(folder.path()), ElementsAre(".step-2.damaged", "damaged-step-3", "step-1", "step-2", "step-3"));
  Checkpoints(folder.path(), Group()).save(state(), 4);
  EXPECT_THAT(names_in(folder.path()), ElementsAre(".step-2.damaged", "damaged-step-3", "step-2", "step-3", "step-4"));
}

TEST_F(Damage, IfNoneIsValidNothingStartsOver) {
  for (const char* step : {"step-1", "step-2"}) detail::write_file(folder / step / "manifest.json", "");
  EXPECT_THAT([&] { Checkpoints(folder.path(), Group()).resume(state()); },
              throws<DamagedCheckpoint>("no checkpoint", "step-1", "step-2"));
}

TEST_F(Damage, ASaveThatRunsOutOfSpaceLeavesTheOthersWhole) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  on_ranks(2, [&](const Group& world) {
    Checkpoints checkpoints(folder.path(), world, {.keep = 1, .async = true});
    world.barrier().wait();
    const rlimit tight{4096, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &tight);
    checkpoints.save(State().add(std::to_string(world.rank()), at::ones({1 + (10000 * world.rank())})), 3);
    EXPECT_THAT([&] { checkpoints.wait(); }, throws<Error>("cannot write", "shard-00002"));
  });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(names_in(folder.path()), ElementsAre("step-1", "step-2"));
  EXPECT_EQ(Checkpoints(folder.path(), Group()).resume(state()), 2);
}

TEST(Checkpoint, ARankNeedsOnlyTheFilesThatHoldItsBoxes) {
  const TempFolder folder;
  on_ranks(2, [&](const Group& world) {
    Training training(world, {.pp = 2}, 0);
    const State state = State().add(training.pipeline.layers());
    save_checkpoint(state, folder / "saved", world);
    if (world.rank() != 0) return;
    remove(folder / "saved/shard-00002-model-00001-of-00001.safetensors");
    training.pipeline.parameters()[0].assign(at::zeros({MlpStackImpl::kDim}));
    load_checkpoint(state, folder / "saved", Group(), {.allow_unread = true});
    expect_values(training.pipeline.parameters(), parameters(balance(Training::make_layers(Group(), 0), 2)[0]), 0);
  });
}

}  // namespace
}  // namespace braid::test
