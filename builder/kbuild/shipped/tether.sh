# Runs its arguments, and kills its process group when standard input ends. kbuild holds the other end of
# that pipe, so even after `kill -9` nothing goes on compiling.
exec 9<&0 </dev/null
umask 022
{ read -r _ <&9; kill -KILL 0; } >/dev/null 2>&1 &
watcher=$!
"$@" 9<&-
status=$?
kill "$watcher"
exit "$status"
