// For `--values`: logs a fingerprint of what each operator writes, its scalar arguments, the state
// of the random generator if it draws from it, and any input that no operator was seen to write.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "device_values.h"

namespace opscope::values {

using fingerprints::Fingerprint;

inline std::atomic<bool> g_on{false};
inline std::atomic<Streams*> g_streams{nullptr};  // like its recording, it is never deleted

// The serials of the blocks whose contents the log accounts for. One that is pushed out only gets
// another fingerprint.
constexpr size_t kKnownSlots = 1 << 20;
inline std::atomic<uint64_t>* g_known = nullptr;
inline std::atomic<uint64_t> g_epoch{0};    // above a serial's 40 bits: a new one forgets them all
constexpr uint64_t kRereadBytes = 1 << 20;  // NumPy may refill a buffer up to this size unnoticed

inline bool is_known(uint64_t serial) {
  return g_known[serial % kKnownSlots].load(std::memory_order_relaxed) == (g_epoch | serial);
}

inline void set_known(uint64_t serial, bool known) {
  g_known[serial % kKnownSlots].store(known ? g_epoch | serial : 0, std::memory_order_relaxed);
}

struct Schema {
  std::vector<uint32_t> names;  // of the arguments; 0 for one that only says where or how to store
  size_t non_blocking = SIZE_MAX;
  bool is_collective, lifts, adopts;
};

struct Argument {
  uint32_t name, text;
  uint64_t hash;
  float number;
};

// A weak reference, since the operator may drop its own.
struct Operand {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  uint8_t role;
};

// One that the operator may draw from, with its state before the operator.
struct Generator {
  at::Generator generator;
  uint64_t state = 0;
};

struct InFlight {
  const Recording* recording = nullptr;
  std::map<std::string, Schema> schemas;
  FlatMap<const Schema*> by_operator;
  uint32_t random_name = 0;

  const Schema* schema = nullptr;  // null between operators
  std::vector<Argument> arguments;
  std::vector<Operand> operands;
  Generator generators[2];  // the CPU's, and a device's
  uint64_t first_serial = 0, serial_limit = 0;
  bool copies_in_background = false;  // what it writes to the CPU is not there yet when it returns
};
inline thread_local InFlight t_op;

inline const Schema& schema_of(Thread& thread, const at::RecordFunction& function,
                               const Operator& op) {
  static const std::unordered_set<std::string> kIgnored = {
      "dtype", "layout",   "device",       "pin_memory",  "memory_format", "non_blocking",
      "copy",  "implicit", "cudnn_enable", "input_dtype", "scalar_type",   "half_to_float"};
  Definitions& definitions = thread.recording.definitions;
  if (t_op.recording != &thread.recording) {
    t_op = {.recording = &thread.recording};
    t_op.random_name = definitions.intern(kStrings, json_text("random state"));
  }
  const Schema*& known = t_op.by_operator[op.name_hash];
  if (known && known->names.size() == op.roles.size()) return *known;
  Schema& schema = t_op.schemas[op.name] = {};
  auto declared = function.operator_schema();
  for (const c10::Argument& argument : declared->arguments()) {
    const std::string& name = argument.name();
    if (name == "non_blocking") schema.non_blocking = schema.names.size();
    schema.names.push_back(kIgnored.count(name) ? 0
                                                : definitions.intern(kStrings, json_text(name)));
  }
  schema.is_collective = op.name.starts_with("c10d::") || op.name.starts_with("_c10d_functional");
  schema.lifts = op.base_name == "aten::lift_fresh";  // `torch.tensor` and `from_numpy` end so
  schema.adopts = op.base_name == "aten::set_";       // as a batch from a loader's worker arrives
  return *(known = &schema);
}

inline uint64_t random_state(const at::Generator& generator) {
  if (!generator.defined()) return 0;
  if (!generator.device().is_cpu())
    return mix(mix(kHashSeed, generator.current_seed()), generator.get_offset());
  auto* cpu = static_cast<at::CPUGeneratorImpl*>(generator.unsafeGetGeneratorImpl());
  const at::mt19937_data_pod data = cpu->engine().data();
  return mix(mix(mix(kHashSeed, data.state_[0]), data.state_[1]), data.left_);
}

inline uint64_t float_bits(double number) { return std::bit_cast<uint32_t>(float(number)); }

inline void log_value(Thread& thread, uint64_t time, uint32_t site, const Access& access,
                      const Fingerprint& print, int64_t elements) {
  uint64_t nonfinite = std::min<uint64_t>(print.nonfinite, (1 << 24) - 1);
  uint64_t layout = access.layout >> 24 ? 0 : access.layout;
  const double* projections = print.projections;
  thread.writer.record(kValue, time, site, access.serial, mix(print.hash, elements) >> 8,
                       float_bits(std::sqrt(print.squares)) | layout << 32,
                       float_bits(print.sum / elements) | nonfinite << 32,
                       float_bits(projections[0]) | uint64_t{access.role} << 32,
                       float_bits(projections[1]), float_bits(projections[2]),
                       float_bits(projections[3]));
}

// A device's value is logged twice with one time, which no other has: now with no figures, and
// when they have arrived. These are added to the roles, as log/reader/late_values.py expects.
constexpr uint8_t kAwaited = 64, kArrived = 128;

inline bool log_on_device(Thread& thread, const c10::TensorImpl* tensor, Access access) {
  static std::atomic<uint64_t> latest{0};
  uint64_t before = latest, time;
  do time = std::max(thread.now(), before + 1);
  while (!latest.compare_exchange_weak(before, time));
  thread.last_time = time;
  auto arrived = [time, elements = tensor->numel_default(), own = &thread.recording](auto& print) {
    Thread* receiver = current_thread();
    if (receiver && &receiver->recording == own)
      log_value(*receiver, time, 0, {.role = kArrived}, print, elements);
  };
  if (!g_streams.load()->add(thread, tensor, arrived)) return false;
  access.role |= kAwaited;
  log_value(thread, time, thread.op.site, access, {}, 1);
  return true;
}

// An input gets a fingerprint only if its block is not known. Gives whether one was logged.
inline bool log_tensor(Thread& thread, const c10::TensorImpl* tensor, uint8_t role) {
  c10::StorageImpl* storage = plain_storage(tensor);
  bool on_cpu = storage && storage->device().is_cpu();
  if (!storage || !(on_cpu || has_streams(storage->device()))) return false;
  Block block = storage_block(thread, storage);
  bool is_input = role == kRead;
  if (is_input && is_known(block.serial)) return false;
  if (!is_input && (t_op.schema->is_collective || (on_cpu && t_op.copies_in_background)))
    return set_known(block.serial, false), false;
  uint64_t elements = tensor->numel_default(), bytes = elements * tensor->dtype().itemsize();
  if (bytes > 64 * block.size + kRereadBytes) return false;  // a small tensor, hugely expanded
  if (!is_readable(tensor) || !fingerprints::with_number_type(tensor, [](auto) {})) return false;
  Access access{block.serial, 0, find_layout(thread, tensor, true), role};
  if (on_cpu) {
    log_value(thread, thread.now(), thread.op.site, access, fingerprints::of(tensor), elements);
  } else if (!log_on_device(thread, tensor, access)) {
    return set_known(block.serial, false), false;
  }
  bool is_whole = bytes >= block.size && tensor->is_non_overlapping_and_dense();
  if (is_whole) set_known(block.serial, !on_cpu || !block.polled || block.size > kRereadBytes);
  return true;
}

inline std::optional<double> number_in(const c10::IValue& value) {
  if (value.isDouble()) return value.toDouble();
  if (value.isInt()) return value.toInt();
  if (value.isBool()) return value.toBool();
  if (!value.isTensor()) return std::nullopt;
  // `x * 2` passes the number as a tensor.
  const c10::TensorImpl* tensor = value.toTensor().unsafeGetTensorImpl();
  c10::StorageImpl* storage = tensor->is_wrapped_number() ? plain_storage(tensor) : nullptr;
  if (!storage || !storage->device().is_cpu()) return std::nullopt;
  const void* data = storage_address(storage);
  if (tensor->dtype() == c10::kDouble) return *static_cast<const double*>(data);
  if (tensor->dtype() == c10::kLong) return *static_cast<const int64_t*>(data);
  return std::nullopt;
}

// A list is hashed whole, and its mean stands for it. Gives whether the value is a scalar at all.
inline bool collect_scalar(Thread& thread, const c10::IValue& value, uint32_t name) {
  Argument argument{.name = name, .hash = kHashSeed};
  size_t count = 0;
  double sum = 0;
  auto add = [&](const c10::IValue& item) {
    std::optional<double> number = number_in(item);
    if (!number) return false;
    argument.hash = mix(argument.hash, std::bit_cast<uint64_t>(*number));
    argument.number = (sum += *number) / ++count;
    return true;
  };
  if (value.isString()) {
    Definitions& definitions = thread.recording.definitions;
    if (!thread.recording.log.definitions_full())
      argument.text = definitions.intern(kStrings, json_text(value.toStringRef().substr(0, 64)));
    argument.hash = hash_text(value.toStringRef());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef())
      if (!add(item)) return false;
  } else if (!add(value)) {
    return false;
  }
  if (name) t_op.arguments.push_back(argument);
  return true;
}

[[gnu::noinline]] inline void begin(Thread& thread, const at::RecordFunction& function,
                                    const Operator& op) {
  const Schema& schema = schema_of(thread, function, op);
  c10::ArrayRef<const c10::IValue> inputs = function.inputs();
  t_op.schema = &schema;
  t_op.arguments.clear();
  t_op.generators[0].generator = at::detail::getDefaultCPUGenerator();
  t_op.generators[1].generator = {};
  std::optional<c10::Device> device;
  auto meet = [&](c10::Device used) {
    if (!has_streams(used)) return;
    g_streams.load()->meet(used.type());
    device = used;
  };
  for (size_t index = 0; index < std::min(inputs.size(), schema.names.size()); ++index) {
    const c10::IValue& value = inputs[index];
    if (value.isDevice()) meet(value.toDevice());
    if (value.isGenerator() && value.toGenerator().defined())
      t_op.generators[!value.toGenerator().device().is_cpu()].generator = value.toGenerator();
    if (collect_scalar(thread, value, schema.names[index])) continue;
    auto collect = [&, role = op.role(inputs, index)](const c10::TensorImpl* tensor) {
      if (plain_storage(tensor)) meet(device_of(tensor));
      if (c10::StorageImpl* storage = schema.lifts ? plain_storage(tensor) : nullptr)
        set_known(storage_block(thread, storage).serial, false);
      if (schema.lifts || role == kRead || role == kUpdate) log_tensor(thread, tensor, kRead);
      if (role != kWrite && role != kUpdate && role != kViewOrRead) return;
      auto* own = const_cast<c10::TensorImpl*>(tensor);
      c10::raw::weak_intrusive_ptr::incref(own);
      t_op.operands.push_back({decltype(Operand::tensor)::reclaim(own), role});
    };
    for_each_tensor(value, collect);
  }
  bool non_blocking = schema.non_blocking < inputs.size() && inputs[schema.non_blocking].isBool() &&
                      inputs[schema.non_blocking].toBool();
  t_op.copies_in_background = device && non_blocking;
  at::Generator& on_device = t_op.generators[1].generator;
  at::Generator usual = device ? g_streams.load()->generator_of(*device) : at::Generator();
  if (!usual.defined() || !on_device.defined()) on_device = usual;
  for (auto& [generator, state] : t_op.generators) state = random_state(generator);
  t_op.first_serial = thread.next_serial;
  t_op.serial_limit = thread.serial_limit;
}

// What the operator allocated is its own work, or else unwritten: neither enters from outside.
inline void know_new_blocks(Thread& thread) {
  uint64_t first = t_op.first_serial;
  if (thread.serial_limit != t_op.serial_limit) {
    for (; first < t_op.serial_limit; ++first) set_known(first, true);
    first = thread.serial_limit - kSerialsAtOnce;
  }
  for (; first < thread.next_serial; ++first) set_known(first, true);
}

// `copied` says that an operator which may return a view has made new memory instead.
[[gnu::noinline]] inline void end(Thread& thread, const at::RecordFunction& function, bool copied) {
  if (!t_op.schema || t_op.recording != &thread.recording) return;
  const Operator& op = *thread.op.info;
  if (!t_op.schema->adopts) know_new_blocks(thread);
  bool logged = false;
  for (const auto& [tensor, role] : t_op.operands) {
    if (tensor.expired()) continue;
    if (role != kViewOrRead) logged |= log_tensor(thread, tensor._unsafe_get_target(), role);
    if (role == kViewOrRead && copied) log_tensor(thread, tensor._unsafe_get_target(), kRead);
  }
  t_op.operands.clear();
  auto output = [&](const c10::TensorImpl* tensor) {
    if (plain_storage(tensor) && has_streams(device_of(tensor)))
      g_streams.load()->meet(device_of(tensor).type());
    if (describe(thread, tensor, kOutput).allocated_at > thread.op.inputs_seen)
      logged |= log_tensor(thread, tensor, kOutput);
  };
  for (const c10::IValue& value : function.outputs()) {
    if (op.output_role == kEmpty || op.returns_written) break;
    if (copied) for_each_tensor(value, output);
    if (op.base_name == "aten::item" || op.base_name == "aten::_local_scalar_dense") {
      if (std::optional<double> number = number_in(value)) {
        log_value(thread, thread.now(), thread.op.site, {.role = kOutput},
                  fingerprints::of(*number), 1);
        logged = true;
      }
    }
  }
  uint64_t drawn_from = 0;
  for (auto& [generator, state] : t_op.generators) {
    if (logged && random_state(generator) != state) drawn_from ^= state;
    generator = {};
  }
  if (drawn_from) t_op.arguments.push_back({.name = t_op.random_name, .hash = drawn_from});
  t_op.schema = nullptr;
  g_streams.load()->send_if_due(thread);
  if (!logged) return;
  for (const Argument& argument : t_op.arguments)
    thread.writer.record(kArgument, thread.last_time, thread.op.site, argument.name,
                         argument.hash >> 8,
                         float_bits(argument.number) | uint64_t{argument.text} << 32);
}

// For when memory may have been written unseen.
inline PyObject* forget_values(PyObject*, PyObject*) {
  g_epoch += kLow40 + 1;
  Py_RETURN_NONE;
}

inline PyObject* record_values(PyObject*, PyObject* on) {
  Thread* thread = current_thread();
  g_on = g_capturing = false;
  if (thread && on == Py_True) {
    if (!g_known) g_known = new std::atomic<uint64_t>[kKnownSlots];
    g_streams = new Streams(thread->recording);
    g_on = true;
  } else if (Streams* streams = g_streams; thread && &streams->recording == &thread->recording) {
    streams->close(*thread);
  }
  return forget_values(nullptr, nullptr);
}

inline PyObject* flush_values(Thread& thread, PyObject* seconds) {
  if (g_on) g_streams.load()->flush(thread, PyFloat_AsDouble(seconds) * 1e9);
  Py_RETURN_NONE;
}

inline PyObject* pause_devices(Thread&, PyObject* paused) {
  g_capturing = paused == Py_True;
  if (g_on) g_streams.load()->wait_for_users();
  Py_RETURN_NONE;
}

// The addresses and sizes of the buffers and their segments, for a history to leave out.
inline PyObject* own_memory(PyObject*, PyObject*) {
  std::vector<std::pair<const void*, long long>> spans;
  for (const void* address : g_on ? g_streams.load()->buffers() : std::vector<const void*>())
    for (int64_t size : {fingerprints::kBufferBytes, fingerprints::kSegmentBytes})
      spans.emplace_back(address, size);
  return list_of(spans, [](auto& span) { return Py_BuildValue("KL", span.first, span.second); });
}

inline PyMethodDef g_methods[] = {
    {"record_values", record_values, METH_O},
    {"forget_values", forget_values, METH_NOARGS},
    {"flush_values", while_recording<flush_values>, METH_O},
    {"pause_devices", while_recording<pause_devices>, METH_O},
    {"own_memory", own_memory, METH_NOARGS},
    {},
};

}  // namespace opscope::values
