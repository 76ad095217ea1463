#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace braid::detail {

/// The names in a list of Slurm's, such as "node[03-07,12],other". Throws a UsageError for a range that is not one, or
/// for more hosts than any cluster has.
std::vector<std::string> expand_slurm_hosts(std::string_view list);

/// The hosts of this process's step, with the one that most likely has task 0 first. Slurm sorts the list, and tells
/// the other tasks nowhere which host that is in a heterogeneous step, or under `--distribution=arbitrary`.
std::vector<std::string> slurm_step_hosts();

/// Whether this process was started by the script of sbatch, and not through srun.
bool in_batch_script();

/// Whether this process was started from the shell of `srun --pty`, which has the variables of task 0 of a step whose
/// other tasks run nothing.
bool in_slurm_shell();

}  // namespace braid::detail
