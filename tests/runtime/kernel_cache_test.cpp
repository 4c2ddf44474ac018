#include "runtime/kernel_cache.hpp"

#include <gmock/gmock.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <functional>
#include <thread>

#include "core/file.hpp"
#include "core/text.hpp"
#include "runtime/shared_library.hpp"
#include "support/full_disk.hpp"
#include "support/scratch_folder.hpp"

namespace matmill {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

CompilerInput small_kernel() {
  return {.title = "Store",
          .source = "#include \"value.cuh\"\nextern \"C\" __global__ void store(int* out) { *out = kValue; }",
          .headers = {{"value.cuh", "constexpr int kValue = 1;"}},
          .options = {"--gpu-architecture=sm_90a"}};
}

pid_t in_child_process(const std::function<bool()>& succeeds) {
  const pid_t child = fork();
  if (child != 0) return child;
  try {
    _exit(succeeds() ? 0 : 1);
  } catch (...) {
    _exit(2);
  }
}

int status_of(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return status;
}

TEST(AtomicFile, ReplacesAFileThroughALinkAndKeepsItsMode) {
  const ScratchFolder folder;
  write_file_atomically(folder / "report", "old");
  ASSERT_EQ(chmod((folder / "report").c_str(), 0600), 0);
  ASSERT_EQ(symlink("report", (folder / "link").c_str()), 0);
  write_file_atomically(folder / "link", "new");
  EXPECT_EQ(read_whole_file(folder / "report"), "new");
  EXPECT_THAT(folder.list(), ElementsAre("link", "report"));
  struct stat file = {};
  stat((folder / "report").c_str(), &file);
  EXPECT_EQ(file.st_mode & 0777U, 0600U);
  EXPECT_THAT([&] { write_file_atomically(folder / "missing/report", ""); },
              ThrowsMessage<Error>(HasSubstr("missing/report: No such file")));
}

mode_t mode_of(const std::string& path) {
  struct stat file = {};
  stat(path.c_str(), &file);
  return file.st_mode & 0777U;
}

TEST(AtomicFile, ANewFileFollowsTheUmaskAndALinkToNothing) {
  const ScratchFolder folder;
  ASSERT_EQ(symlink("report", (folder / "link").c_str()), 0);
  const mode_t before = umask(027);
  write_file_atomically(folder / "link", "new");
  umask(before);
  EXPECT_EQ(read_whole_file(folder / "report"), "new");
  EXPECT_EQ(mode_of(folder / "report"), 0640U);
}

TEST(KernelCache, IsPrivateUnlessItsFolderWasMadeForOthers) {
  const ScratchFolder folder;
  const mode_t before = umask(0);
  mkdir((folder / "deployed").c_str(), 0755);
  mkdir((folder / "open").c_str(), 0777);
  for (const auto& [name, mode] : {std::pair{"new", 0700U}, {"deployed", 0755U}, {"open", 0700U}}) {
    const std::string kernels = folder / name + "/kernels";
    keep_cubin(small_kernel(), {'k'}, kernels);
    EXPECT_EQ(mode_of(kernels), mode) << name;
    EXPECT_EQ(mode_of(std::filesystem::directory_iterator(kernels)->path()), mode & 0644U) << name;
  }
  umask(before);
  EXPECT_EQ(mode_of(folder / "new"), 0700U);
}

TEST(KernelCache, WhatOthersCanWriteIsNotTrusted) {
  const ScratchFolder folder;
  const Cubin marker = {'k'};
  keep_cubin(small_kernel(), marker, folder.path());
  const std::string entry = folder / folder.list().at(0);
  chmod(folder.path().c_str(), 0770);
  EXPECT_NE(cached_cubin(small_kernel(), folder.path()), marker);
  EXPECT_THAT(cache_objection(folder.path()), HasSubstr("other users can write"));
  chmod(folder.path().c_str(), 0700);
  EXPECT_EQ(cached_cubin(small_kernel(), folder.path()), marker);
  chmod(entry.c_str(), 0666);
  EXPECT_NE(cached_cubin(small_kernel(), folder.path()), marker);
  EXPECT_EQ(mode_of(entry) & 022U, 0U);
}

TEST(KernelCache, TheKeyCoversSourceHeadersAndOptions) {
  std::vector<CompilerInput> inputs(4, small_kernel());
  inputs[1].source += " ";
  inputs[2].headers[0].text = "constexpr int kValue = 2;";
  inputs[3].options[0] = "--gpu-architecture=sm_80";
  for (std::size_t i = 1; i < inputs.size(); ++i) EXPECT_NE(content_key(inputs[i]), content_key(inputs[0])) << i;
  EXPECT_EQ(content_key(small_kernel()), content_key(inputs[0]));
}

TEST(KernelCache, AKernelDependsOnTheHeadersThatItReachesAndNoOthers) {
  std::vector<std::string> names;
  for (const auto& header : compiler_input({"kernels/groups.cuh", "Any"}, 90).headers) names.emplace_back(header.name);
  EXPECT_THAT(names, ElementsAre("kernels/groups.cuh", "kernels/portable.cuh", "cstdint", "matmill/tensor.hpp"));
  EXPECT_EQ(entry_name({"", "hopper::Stream<DType::bf16, Tile<8>>"}), "matmill_Stream");
  EXPECT_EQ(entry_name({"", "Route"}), "matmill_Route");
}

TEST(KernelCache, AStoredKernelIsNotCompiledAgain) {
  const ScratchFolder folder;
  cached_cubin(small_kernel(), folder.path());
  const std::string file = folder.list().at(0);
  const Cubin marker = {'m', '\n', '\0', 'k'};
  KernelStore(folder.path()).write(file.substr(0, file.rfind('.')), marker);
  EXPECT_EQ(cached_cubin(small_kernel(), folder.path()), marker);
  EXPECT_THAT(file, HasSubstr(text("nvrtc{}.{}", nvrtc_info().major, nvrtc_info().minor)));
}

TEST(KernelCache, ADamagedEntryIsRebuilt) {
  const ScratchFolder folder;
  const Cubin good = cached_cubin(small_kernel(), folder.path());
  const std::string path = folder / folder.list().at(0);
  const std::string entry = read_whole_file(path).value();
  std::string flipped = entry;
  flipped[entry.size() / 2] ^= 1;
  const std::string other_version = std::string(entry).replace(entry.find(" 1 "), 3, " 2 ");
  for (const std::string& damaged : {std::string(), entry.substr(0, entry.size() - 1), flipped, other_version}) {
    write_file_atomically(path, damaged);
    EXPECT_EQ(cached_cubin(small_kernel(), folder.path()), good);
    EXPECT_EQ(read_whole_file(path), entry);
  }
}

TEST(KernelCache, AFolderThatCannotBeWrittenIsTolerated) {
  const ScratchFolder folder;
  write_file_atomically(folder / "file", "");  // unlike a permission bit, this also stops root
  EXPECT_EQ(cached_cubin(small_kernel(), folder / "file/kernels"), compile(small_kernel()).cubin);
}

TEST(KernelCache, AFullDiskIsToleratedAndCounted) {
  const ScratchFolder folder;
  const int before = unkept_kernel_count();
  EXPECT_EQ(with_room_for(100, [&] { return cached_cubin(small_kernel(), folder.path()); }),
            compile(small_kernel()).cubin);
  EXPECT_EQ(unkept_kernel_count(), before + 1);
  EXPECT_THAT(folder.list(), ElementsAre());
}

TEST(KernelCache, ThreadsReadWholeEntriesWhileOthersReplaceThem) {
  const ScratchFolder folder;
  const KernelStore store(folder / "kernels");
  std::vector<std::jthread> threads;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    threads.emplace_back([&store, letter] {
      for (int round = 0; round < 20; ++round) {
        store.write("key", Cubin(100000, letter));
        const Cubin read = store.read("key").value();
        EXPECT_EQ(read, Cubin(100000, read.at(0)));
      }
    });
  }
}

TEST(KernelCache, EightProcessesRaceAndOneIsKilledWhileWriting) {
  const ScratchFolder folder;
  const Cubin good = compile(small_kernel()).cubin;
  const auto gets_good_kernel = [&] { return cached_cubin(small_kernel(), folder.path()) == good; };
  const auto dies_writing = [&] {
    const FullDisk disk(good.size() / 2, [](int /*signal*/) { raise(SIGKILL); });
    return gets_good_kernel();
  };
  ASSERT_EQ(WTERMSIG(status_of(in_child_process(dies_writing))), SIGKILL);
  ASSERT_THAT(folder.list(), ElementsAre(HasSubstr(".tmp-")));

  const pid_t victim = in_child_process(dies_writing);
  std::vector<pid_t> ranks(7);
  std::ranges::generate(ranks, [&] { return in_child_process(gets_good_kernel); });
  for (const pid_t rank : ranks) EXPECT_EQ(status_of(rank), 0);
  status_of(victim);
  EXPECT_THAT(folder.list(), Contains(EndsWith(".kernel")).Times(1));
  EXPECT_TRUE(gets_good_kernel());
}

TEST(KernelCache, TheFolderFollowsTheEnvironment) {
  const auto follows = [] {
    const auto is = [](const char* variable, const char* value, const char* folder) {
      return setenv(variable, value, 1) == 0 && kernel_cache_folder() == folder;
    };
    return clearenv() == 0 && is("HOME", "/h", "/h/.cache/matmill/kernels") &&
           is("XDG_CACHE_HOME", "/x", "/x/matmill/kernels") && is("MATMILL_CACHE_DIR", "/m", "/m/kernels");
  };
  EXPECT_EQ(status_of(in_child_process(follows)), 0);
}

TEST(Compiler, AnErrorCarriesTheLog) {
  EXPECT_THAT(
      [] {
        compile_kernel({"kernels/simt.cuh", "NoSuchKernel"}, 90);
      },
      ThrowsMessage<Error>(HasSubstr("\"NoSuchKernel\" is undefined")));
}

TEST(SharedLibrary, SaysWhatIsMissingAndHonoursItsVariable) {
  const LibrarySearch search = {"Absent", {"libmatmill-absent.so.1"}, "MATMILL_TEST_LIBRARY", "absent", "install it"};
  const auto open = [&] { return SharedLibrary(search); };
  EXPECT_THAT(open, ThrowsMessage<Error>(HasSubstr("was not found; install it, or set MATMILL_TEST_LIBRARY")));
  setenv(search.variable, "/no/such/library.so", 1);
  EXPECT_THAT(open, ThrowsMessage<Error>(HasSubstr("/no/such/library.so")));
  setenv(search.variable, nvrtc_info().path.c_str(), 1);
  EXPECT_THAT(open().find("nvrtcVersion"), Not(nullptr));
  void (*function)() = nullptr;
  EXPECT_THROW(open().bind(function, "absent"), Error);
  const LibrarySearch held = {"The C library", {"libc.so.6"}, search.variable, "", ""};
  EXPECT_EQ(SharedLibrary(held).path(), nvrtc_info().path);
  unsetenv(search.variable);
}

}  // namespace
}  // namespace matmill
