#pragma once

#include "data/prepare.h"
#include "data/records.h"

#include <string>
#include <vector>

namespace braid::data {

/// Whether braid was built with Apache Arrow.
bool reads_tables();

/// Reads the columns of a Parquet, Arrow or CSV file that a record may need, and adds to `notices` what it passed
/// over. The first call loads the module that links Arrow, which would slow down and enlarge every process otherwise.
void read_table(const Input& input, const JsonFields& fields, const TakeRows& take, std::vector<std::string>& notices);

}  // namespace braid::data
