// A file of the log. The program may close its descriptor, as a daemon closes all, and then get
// the same number for a file of its own. So each use checks that the descriptor is still ours.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <utility>

namespace opscope {

class File {
 public:
  File() = default;
  File(const File&) = delete;
  ~File() { close(); }

  bool open(std::string path, int flags) {
    close();
    path_ = std::move(path);
    flags_ = flags & ~(O_CREAT | O_TRUNC);
    return attach(flags);
  }

  // -1 if the file is closed, or cannot be opened again.
  int descriptor() {
    if (!is_ours() && !path_.empty()) attach(flags_);
    return descriptor_;
  }

  bool write(const void* data, size_t size) {
    int file = descriptor();
    for (auto* at = static_cast<const char*>(data); size && file >= 0;) {
      ssize_t written = ::write(file, at, size);
      if (written < 0 && errno == EINTR) continue;
      if (written <= 0) return false;
      at += written;
      size -= written;
    }
    return file >= 0;
  }

  void close() {
    if (is_ours()) ::close(descriptor_);
    descriptor_ = -1;
    path_.clear();
  }

 private:
  bool attach(int flags) {
    descriptor_ = ::open(path_.c_str(), flags | O_CLOEXEC, 0666);
    // In place of a closed stdout, it would get what the program prints.
    if (int low = descriptor_; low >= 0 && low <= STDERR_FILENO) {
      descriptor_ = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
      ::close(low);
    }
    return descriptor_ >= 0 && !fstat(descriptor_, &opened_);
  }

  bool is_ours() const {
    struct stat now;
    return descriptor_ >= 0 && !fstat(descriptor_, &now) && now.st_ino == opened_.st_ino &&
           now.st_dev == opened_.st_dev;
  }

  std::string path_;
  int flags_ = 0;
  int descriptor_ = -1;
  struct stat opened_ = {};
};

}  // namespace opscope
