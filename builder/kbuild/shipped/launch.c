/* The compiler launcher: `launch FOLDER COMPILER ARGS...`.
 *
 * It asks kbuild, over the socket in FOLDER, when this file may compile and with how many threads. Afterwards it
 * reports the compiler's peak memory and CPU time, the object's size and the exit status. If kbuild is not listening,
 * as in `kbuild shell`, it only runs the compiler.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

static int connect_to_kbuild(const char *folder) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  /* The path goes through /proc, because a socket's path may have only 107 bytes. */
  snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/budget", open(folder, O_PATH | O_CLOEXEC));
  int channel = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  return connect(channel, (struct sockaddr *)&address, sizeof address) == 0 ? channel : -1;
}

static _Noreturn void execute(char **argv) {
  execvp(argv[0], argv);
  perror(argv[0]);
  _exit(127);
}

int main(int argc, char **argv) {
  int channel = connect_to_kbuild(argv[1]);
  if (channel < 0) execute(argv + 2);

  const char *source = "", *object = "";
  int architectures = 0; /* nvcc can use one thread for each architecture. */
  for (int i = 2; i < argc; i++) {
    if (strcmp(argv[i - 1], "-c") == 0) source = argv[i];
    if (strcmp(argv[i - 1], "-o") == 0) object = argv[i];
    if (strstr(argv[i], "arch=compute_")) architectures++;
  }
  char threads[16] = {0}, flag[32];
  dprintf(channel, "%d %s\n", architectures, source);
  if (read(channel, threads, sizeof threads - 1) <= 0) return 1;

  char **command = calloc(argc, sizeof *command);
  memcpy(command, argv + 2, (argc - 2) * sizeof *command);
  if (atoi(threads) > 1) {
    snprintf(flag, sizeof flag, "--threads=%d", atoi(threads));
    command[argc - 2] = flag;
  }
  pid_t child = fork();
  if (child == 0) execute(command);

  int status;
  struct rusage usage;
  if (child < 0 || wait4(child, &status, 0, &usage) < 0) {
    perror("launch");
    return 1;
  }
  struct stat object_info;
  long size = stat(object, &object_info) == 0 ? object_info.st_size : 0;
  long cpu_ms = (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000 +
                (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1000;
  dprintf(channel, "%ld %ld %ld %d\n", usage.ru_maxrss, cpu_ms, size, status);
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  fprintf(stderr, "%s: the compiler died due to signal %d\n", source, WTERMSIG(status));
  return 128 + WTERMSIG(status);
}
