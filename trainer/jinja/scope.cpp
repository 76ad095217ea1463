#include "jinja/scope.h"

#include <braid/error.h>

#include "jinja/builtins.h"

namespace braid::jinja {
namespace {

class Cycle : public Object {
 public:
  explicit Cycle(size_t index) : index_(index) {}

  Value call(Arguments& arguments) override {
    if (arguments.positional.empty() || !arguments.named.empty()) throw UsageError("loop.cycle takes a list of values");
    return arguments.positional[index_ % arguments.positional.size()];
  }

 private:
  size_t index_;
};

}  // namespace

Value Loop::attribute(const Value& name) {
  const Values& items = items_.if_sequence()->items;
  const std::string_view asked = name.text().view();
  if (asked == "index0") return index;
  if (asked == "index") return index + 1;
  if (asked == "first") return index == 0;
  if (asked == "last") return index + 1 == items.size();
  if (asked == "length") return items.size();
  if (asked == "revindex") return items.size() - index;
  if (asked == "revindex0") return items.size() - index - 1;
  if (asked == "previtem" && index > 0) return items[index - 1];
  if (asked == "nextitem" && index + 1 < items.size()) return items[index + 1];
  if (asked == "depth" || asked == "depth0") return asked == "depth" ? 1 : 0;
  if (asked == "cycle") return {make_counted<Cycle>(index)};
  if (asked == "changed") throw UsageError("loop.changed is not supported");
  return name.as_missing_key();
}

}  // namespace braid::jinja
