// What each operator does with its arguments: the schema, corrected by capture/roles.py.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/record_function.h>

#include <map>

#include "maps.h"
#include "format.h"

namespace opscope {

struct RoleRules {
  std::map<std::string, uint8_t> roles;  // by argument; "*" for every input, "return" for outputs
  std::string only_if;                   // a bool argument without which `roles` do not apply
};

inline std::map<std::string, RoleRules> g_role_rules;  // by operator, without the overload

// What every call reads comes first, in one cache line.
struct alignas(64) Operator {
  c10::SmallVector<uint8_t, 16> roles;
  int only_if = -1;
  mutable uint32_t number = 0;  // in the log, once it has been defined there
  uint8_t output_role = kOutput;
  bool may_return_input = false;
  bool returns_alias = false, returns_written = false;
  bool in_place = false;  // it returns its first argument, in the memory that that had
  bool built_in = false;  // its schema is never replaced
  uint64_t name_hash = 0;
  std::string name;  // as in "aten::add.Tensor"
  std::string base_name;
  std::vector<uint8_t> schema_roles;

  uint8_t role(c10::ArrayRef<const c10::IValue> inputs, size_t index) const {
    if (index >= roles.size()) return kRead;
    bool off =
        size_t(only_if) < inputs.size() && inputs[only_if].isBool() && !inputs[only_if].toBool();
    return off ? schema_roles[index] : roles[index];
  }
};

inline uint8_t schema_role(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  if (!alias) return kRead;
  if (!alias->isWrite()) return kViewOrRead;
  return argument.is_out() ? kWrite : kUpdate;
}

inline std::shared_ptr<const Operator> describe_operator(const c10::FunctionSchema& schema) {
  auto op = std::make_shared<Operator>();
  op->base_name = schema.name();
  op->name = schema.name() + (schema.overload_name().empty() ? "" : "." + schema.overload_name());
  op->name_hash = hash_text(op->name);
  op->built_in = schema.name().rfind("aten::", 0) == 0;
  auto found = g_role_rules.find(schema.name());
  RoleRules rules = found == g_role_rules.end() ? RoleRules() : found->second;
  for (const c10::Argument& argument : schema.arguments()) {
    if (argument.name() == rules.only_if) op->only_if = op->roles.size();
    auto rule = rules.roles.find(argument.name());
    if (rule == rules.roles.end() && !argument.is_out()) rule = rules.roles.find("*");
    op->schema_roles.push_back(schema_role(argument));
    op->roles.push_back(rule == rules.roles.end() ? op->schema_roles.back() : rule->second);
    op->may_return_input |= op->roles.back() == kViewOrRead;
  }
  for (const c10::Argument& result : schema.returns()) {
    op->returns_alias |= schema_role(result) != kRead;
    op->returns_written |= result.alias_info() && result.alias_info()->isWrite();
  }
  op->in_place = op->built_in && op->returns_written && schema.name().ends_with('_') &&
                 (op->roles[0] == kUpdate || op->roles[0] == kWrite);
  if (rules.roles.count("return")) op->output_role = rules.roles["return"];
  return op;
}

// One for each thread. Operators stay alive as long as it does.
class OperatorCache {
 public:
  // Null for an event with no schema, such as a profiler's or TorchDynamo's marker.
  const Operator* find(const at::RecordFunction& function) {
    // `operator_schema()` copies. This pointer lies in the schema, or is one constant without any.
    auto key = reinterpret_cast<uint64_t>(function.overload_name());
    const Known* known = by_schema_.find(key);
    if (known && (known->lasts || matches(*known->op, function))) return known->op;
    return add(key, function);
  }

 private:
  struct Known {
    const Operator* op;
    bool lasts;  // known without a look at `op`, which is seldom in the processor's cache
  };

  // A library's operator can be removed, and another defined at its address.
  static bool matches(const Operator& op, const at::RecordFunction& function) {
    return op.base_name == function.name() && op.roles.size() == function.num_inputs();
  }

  [[gnu::noinline]] const Operator* add(uint64_t key, const at::RecordFunction& function) {
    auto schema = function.operator_schema();
    if (schema) owned_.push_back(describe_operator(*schema));
    const Operator* op = schema ? owned_.back().get() : nullptr;
    by_schema_[key] = {op, !op || op->built_in};
    return op;
  }

  FlatMap<Known> by_schema_;
  std::vector<std::shared_ptr<const Operator>> owned_;
};

// Visits the defined tensors in a value, through optionals, lists and tuples, in order.
template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor().unsafeGetTensorImpl());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isInt()) return;
      for_each_tensor(item, visit);
    }
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) for_each_tensor(item, visit);
  }
}

}  // namespace opscope
