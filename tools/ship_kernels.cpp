// Compiles Hopper's kernels into a folder, for a package to carry: the default ones and, with `all`, those of every
// ordinary checkpoint.
#include <cstdio>
#include <string_view>

#include "dispatch/checkpoint_kernels.hpp"
#include "dispatch/dispatch.hpp"
#include "runtime/kernel_cache.hpp"

int main(int count, char** arguments) {
  using namespace matmill;
  const std::string_view which = count == 3 ? arguments[2] : "";
  if (which != "all" && which != "default") {
    std::fputs("usage: matmill_ship_kernels FOLDER all|default\n", stderr);
    return 2;
  }
  try {
    compile_into(arguments[1], default_kernels(kHopper), kHopper);
    if (which == "all") compile_into(arguments[1], checkpoint_kernels(), kHopper);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
