// The parts of libstdc++ that break when a second copy of it is loaded beside torch's.
#include <torch/csrc/stable/library.h>

#include <charconv>
#include <condition_variable>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <regex>
#include <sstream>
#include <thread>

namespace {

std::string exercise(std::string folder) {
  std::stringstream out;
  out << std::fixed << std::setprecision(2) << 3.14159 << ' ' << std::hex << 255 << std::dec;
  out << ' ' << std::regex_replace(std::string("sm_90a"), std::regex(R"([[:digit:]]+)"), "N");

  const std::filesystem::path file = std::filesystem::path(folder) / "a" / "number.txt";
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file) << 1234;
  int number = 0;
  std::ifstream(file) >> number;
  out << ' ' << number << ' ' << std::filesystem::file_size(file);
  try {
    out << std::filesystem::file_size(file / "missing");
  } catch (const std::system_error& error) {
    out << ' ' << (error.code() == std::errc::not_a_directory);
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::exception_ptr thrown;
  std::thread thread([&] {
    std::lock_guard lock(mutex);
    thrown = std::make_exception_ptr(std::out_of_range("across"));
    changed.notify_one();
  });
  std::unique_lock lock(mutex);
  changed.wait(lock, [&] { return thrown != nullptr; });
  lock.unlock();
  thread.join();
  try {
    std::rethrow_exception(thrown);
  } catch (const std::logic_error& error) {
    out << ' ' << error.what();
  }

  char digits[32];
  out << ' ' << std::string(digits, std::to_chars(digits, digits + sizeof digits, 0.25).ptr);
  std::cout << "cout " << 1.5 << std::endl;
  return out.str();
}

void fail() { throw std::runtime_error("thrown through torch"); }

}  // namespace

STABLE_TORCH_LIBRARY(runtime, m) {
  m.def("exercise(str folder) -> str");
  m.def("fail() -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(runtime, CompositeExplicitAutograd, m) {
  m.impl("exercise", TORCH_BOX(&exercise));
  m.impl("fail", TORCH_BOX(&fail));
}
