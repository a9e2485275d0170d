# strip.sh SYMBOLS OPTION FILE...: strips each file with that option, unless it is empty. Unless SYMBOLS is empty, it
# first saves the symbols of the Nth file there, as N.debug.
set -eu
symbols=$1
option=$2
shift 2
count=0
for file in "$@"; do
  if [ -n "$symbols" ]; then objcopy --only-keep-debug "$file" "$symbols/$count.debug"; fi
  if [ -n "$option" ]; then strip "$option" "$file"; fi
  count=$((count + 1))
done
