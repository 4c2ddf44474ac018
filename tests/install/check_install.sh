#!/usr/bin/env bash
# Installs a build, moves it, and uses it as another project would. Arguments: cmake, and the build folder.
set -euo pipefail
cmake=$1
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$cmake" --install "$2" --prefix "$scratch/staged"
mv "$scratch/staged" "$scratch/prefix"
"$scratch/prefix/bin/matmill" info

for examples in examples tests/released/0.1/examples; do
  "$cmake" -S "$root/$examples" -B "$scratch/$examples" -DCMAKE_PREFIX_PATH="$scratch/prefix" \
    -DCMAKE_C_FLAGS="-std=c99 -pedantic -Wall -Wextra -Werror"
  "$cmake" --build "$scratch/$examples"
  diff <("$scratch/$examples/linear_c") <(printf '%s\n' "1.5 2 6" "4.5 5 15" \
    "x has 3 columns and w has 2; both must be k, with x as [m, k] and w as [n, k]")
  diff <("$scratch/$examples/quantized_linear") <(printf '%s\n' "nvfp4-a16 on cpu: out[0, 0] = 768")
done

library=$(find "$scratch/prefix" -name libmatmill.so)
exported=$(nm --dynamic --defined-only --demangle "$library" | cut -d' ' -f3-)
if grep -vE '^(matmill_|matmill::|(typeinfo|typeinfo name|vtable) for matmill::Error$)' <<<"$exported" ||
  grep -E '^matmill::(driver|validate|Kernel)' <<<"$exported"; then
  echo "the library exports the symbols above, which are not its API" >&2
  exit 1
fi
if readelf --dynamic "$library" "$scratch/prefix/bin/matmill" | grep NEEDED |
  grep -vE '\[(lib(c|m|dl|pthread|gcc_s|stdc\+\+)\.so|ld-linux)'; then
  echo "the library or the command needs the libraries above, which another machine may lack" >&2
  exit 1
fi
