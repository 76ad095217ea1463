#include "comm/header.h"

#include "comm/transport.h"

#include <c10/util/hash.h>
#include <fmt/format.h>

namespace braid::detail {

Header Header::of(const Request& request) {
  if (request.stands_for) return *request.stands_for;
  if (request.operation == Operation::AllToAll) return {.operation = Operation::AllToAll};
  const bool transfer = is_transfer(request.operation);
  const bool of_inputs = request.operation == Operation::ReduceScatter || request.operation == Operation::Gather ||
                         request.outputs.empty();
  Header header = transfer ? Header{Operation::Send} : Header{request.operation, request.reduce, request.peer};
  if (request.tag) {
    const std::string& name = request.tag->name;
    const size_t shown = std::min(name.size(), header.subject.size() - 1);
    name.copy(header.subject.data(), shown, name.size() - shown);
    header.layout = c10::get_hash(name, request.tag->number);
  }
  for (const int64_t offset : request.row_offsets) header.layout = c10::get_hash(header.layout, offset);
  for (const auto& tensor : of_inputs ? request.inputs : request.outputs) {
    header.tensors += 1;
    header.bytes += tensor.nbytes();
    header.layout =
        c10::get_hash(header.layout, tensor.nbytes(), transfer ? 0 : static_cast<int>(tensor.scalar_type()));
  }
  return header;
}

std::string Header::describe() const {
  std::string text(to_string(operation));
  if (tensors == 0) return text;
  if (is_reduction(operation)) text += fmt::format(" ({})", to_string(reduce));
  if (has_root(operation)) text += fmt::format(" (root {})", root);
  text += fmt::format(" of {} bytes{}", bytes, tensors == 1 ? "" : fmt::format(" in {} tensors", tensors));
  return subject[0] == '\0' ? text : fmt::format("{} for '{}'", text, subject.data());
}

void Header::expect(const Header& theirs, int peer, const Roster& roster, Operation kind, uint64_t number) const {
  if (theirs == *this) return;
  std::string_view hint;
  if (theirs.describe() == describe()) {
    hint =
        subject[0] == '\0' ? ", with other dtypes or lengths" : ", with other dtypes or for another layer of that name";
  }
  roster.session->fail(Alarm::Kind::Failure, fmt::format("ranks disagree in {}: {} expects {}, but {} called {}{}",
                                                         roster.describe(kind, number), roster.describe({roster.rank}),
                                                         describe(), roster.describe({peer}), theirs.describe(), hint));
}

}  // namespace braid::detail
