# strip.sh SYMBOLS FILE...: strips each file. Unless SYMBOLS is empty, it first saves the symbols of the
# Nth file there, as N.debug.
set -eu
symbols=$1
shift
count=0
for file in "$@"; do
  if [ -n "$symbols" ]; then objcopy --only-keep-debug "$file" "$symbols/$count.debug"; fi
  strip --strip-all "$file"
  count=$((count + 1))
done
