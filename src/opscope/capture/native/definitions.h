// Gives each distinct stack frame, site, layout and name a number, and logs it once.
#pragma once

#include "log.h"

namespace opscope {

inline void append_json_char(std::string& out, uint32_t code) {
  char escape[16];
  if (code >= 0x10000) {
    append_json_char(out, 0xd800 + ((code - 0x10000) >> 10));
    append_json_char(out, 0xdc00 + (code & 0x3ff));
  } else if (code < 0x20 || code > 0x7e || code == '"' || code == '\\') {
    out.append(escape, snprintf(escape, sizeof escape, "\\u%04x", code));
  } else {
    out += static_cast<char>(code);
  }
}

[[gnu::noinline]] inline std::string json_text(std::string_view text) {
  std::string out = "\"";
  for (unsigned char c : text) append_json_char(out, c);
  return out + '"';
}

template <class Numbers>
std::string json_numbers(const Numbers& numbers) {
  std::string out;
  for (auto number : numbers) out += (out.empty() ? "" : ",") + std::to_string(number);
  return out;
}

enum Table { kStrings, kFrames, kSites, kLayouts, kOperators, kDevices, kTableCount };

class Definitions {
 public:
  explicit Definitions(Log& log) : log_(log) {}

  // `fields` is the JSON after the number. Numbers start at 1; 0 stands for none or too many.
  [[gnu::noinline]] uint32_t intern(Table table, const std::string& fields) {
    static constexpr const char* kNames[] = {"string", "frame", "site", "layout", "op", "device"};
    static constexpr uint32_t kLimits[] = {kMaxSite, kMaxSite, kMaxSite, ~0u, kMaxOperator, 255};
    std::lock_guard guard(mutex_);
    FlatMap<uint32_t>& known = known_[table];
    uint64_t key = hash_text(fields);
    if (uint32_t* number = known.find(key)) return *number;
    if (known.size() == kLimits[table] || (table == kLayouts && log_.definitions_full())) return 0;
    uint32_t number = known.size() + 1;
    unwritten_ += "[\"" + (kNames[table] + ("\"," + std::to_string(number))) + "," + fields + "]\n";
    // Only a site refers to a frame, so frames wait for the site's write.
    if (table != kFrames) log_.define(std::exchange(unwritten_, {}));
    return known[key] = number;
  }

  void clear() {
    std::lock_guard guard(mutex_);
    for (auto& known : known_) known.clear();
  }

 private:
  Log& log_;
  std::mutex mutex_;
  FlatMap<uint32_t> known_[kTableCount];
  std::string unwritten_;
};

}  // namespace opscope
