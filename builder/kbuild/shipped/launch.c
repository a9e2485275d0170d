/* The compiler launcher: `launch FOLDER COMPILER ARGS...`.
 *
 * It sends the command to kbuild, over the socket in FOLDER, and then does what kbuild asks. kbuild decides what to
 * run and what to take from its cache, but it opens none of the build's files itself, so a link that a project plants
 * cannot lead it out of the sandbox. If kbuild is not listening, as in `kbuild shell`, the launcher only runs the
 * compiler. workspace/steps/launcher.py is the other side of this.
 *
 * Text and numbers travel as strings that end in a zero byte. A list or a block of bytes follows its length.
 */
#define _GNU_SOURCE
#include <errno.h>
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

static FILE *requests, *replies;

static void fail(const char *what) {
  perror(what);
  _exit(1);
}

static void talk_over(int channel) {
  requests = fdopen(channel, "r");
  replies = fdopen(fcntl(channel, F_DUPFD_CLOEXEC, 0), "w");
}

static char *receive_text(void) {
  char *text = NULL;
  size_t room = 0;
  if (getdelim(&text, &room, 0, requests) <= 0) _exit(1); /* kbuild has gone. */
  return text;
}

static long receive_number(void) { return atol(receive_text()); }

static char **receive_list(void) {
  long count = receive_number();
  char **list = calloc(count + 1, sizeof *list);
  for (long i = 0; i < count; i++) list[i] = receive_text();
  return list;
}

static void send_text(const char *text) { fwrite(text, 1, strlen(text) + 1, replies); }

static void send_number(long number) { fprintf(replies, "%ld%c", number, 0); }

static void send_list(char **list) {
  long count = 0;
  while (list[count]) count++;
  send_number(count);
  for (long i = 0; i < count; i++) send_text(list[i]);
}

/* Sends all that can be read from a descriptor, and closes it. A length of -1 says that it was not open. */
static void send_contents(int descriptor) {
  if (descriptor < 0) return send_number(-1);
  char *data, block[1 << 16];
  size_t size;
  ssize_t count;
  FILE *memory = open_memstream(&data, &size);
  while ((count = read(descriptor, block, sizeof block)) > 0) fwrite(block, 1, count, memory);
  if (count < 0 || fclose(memory) != 0) fail("launch");
  send_number(size);
  fwrite(data, 1, size, replies);
  free(data);
  close(descriptor);
}

/* Copies a block to a stream, or drops it if there is none. Returns the reason if it could not be written. */
static int receive_contents(FILE *target) {
  char block[1 << 16];
  int error = target ? 0 : errno;
  for (size_t left = receive_number(), count; left > 0; left -= count) {
    count = fread(block, 1, left < sizeof block ? left : sizeof block, requests);
    if (count == 0) _exit(1);
    if (!error && fwrite(block, 1, count, target) != count) error = errno;
  }
  return error;
}

static void execute(char **argv) {
  execvp(argv[0], argv);
  perror(argv[0]);
  _exit(127);
}

static void run(void) {
  char *folder = receive_text();
  char **variables = receive_list();
  char **argv = receive_list();
  int output[2], status;
  if (pipe2(output, O_CLOEXEC) != 0) fail("launch");
  pid_t child = fork();
  if (child == 0) {
    dup2(output[1], STDOUT_FILENO);
    dup2(output[1], STDERR_FILENO);
    if (chdir(folder) != 0) fail(folder);
    environ = variables;
    execute(argv);
  }
  close(output[1]);
  send_contents(output[0]);
  struct rusage usage;
  if (child < 0 || wait4(child, &status, 0, &usage) < 0) fail("launch");
  send_number(status);
  send_number(usage.ru_maxrss);
  send_number((usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000 +
              (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1000);
}

/* Sends one line for each path: nothing if it is absent, `d` if it is no plain file, and else a few numbers. */
static void look(void) {
  char **paths = receive_list(), *lines;
  size_t size;
  FILE *memory = open_memstream(&lines, &size);
  for (; *paths; paths++) {
    struct stat file;
    if (stat(*paths, &file) != 0) {
      fputs("\n", memory);
    } else if (!S_ISREG(file.st_mode)) {
      fputs("d\n", memory);
    } else {
      fprintf(memory, "%ld %ld%09ld %lu:%lu\n", file.st_size, file.st_ctim.tv_sec, file.st_ctim.tv_nsec, file.st_dev,
              file.st_ino);
    }
  }
  fclose(memory);
  send_number(size);
  fwrite(lines, 1, size, replies);
}

/* Makes the folders on a path, and then the file, unless the path ends in a slash. */
static void write_file(void) {
  char *path = receive_text();
  for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = 0;
    mkdir(path, 0777);
    *slash = '/';
  }
  if (path[strlen(path) - 1] == '/') {
    receive_contents(NULL);
    return send_number(0);
  }
  unlink(path);
  FILE *file = fopen(path, "we");
  int error = receive_contents(file);
  if (file && fclose(file) != 0 && !error) error = errno;
  send_number(error);
}

/* Starts a second launcher, so that two steps can run at once, and hands kbuild the socket that leads to it. */
static void duplicate(void) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) fail("launch");
  if (fork() == 0) {
    fclose(requests);
    fclose(replies);
    close(ends[0]);
    return talk_over(ends[1]);
  }
  union {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
  } control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
  memcpy(CMSG_DATA(&control.header), &ends[0], sizeof(int));
  struct iovec byte = {.iov_base = "", .iov_len = 1};
  struct msghdr message = {.msg_iov = &byte, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  if (sendmsg(fileno(replies), &message, 0) < 0) fail("launch");
  close(ends[0]);
  close(ends[1]);
}

int main(int argc, char **argv) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  /* The path goes through /proc, because a socket's path may have only 107 bytes. */
  snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/socket", open(argv[1], O_PATH | O_CLOEXEC));
  int channel = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(channel, (struct sockaddr *)&address, sizeof address) != 0) execute(argv + 2);

  talk_over(channel);
  send_text(getcwd(NULL, 0));
  send_list(environ);
  send_list(argv + 2);
  while (fflush(replies) == 0) {
    char *request = receive_text();
    if (strcmp(request, "run") == 0) run();
    if (strcmp(request, "look") == 0) look();
    if (strcmp(request, "read") == 0) send_contents(open(receive_text(), O_RDONLY));
    if (strcmp(request, "write") == 0) write_file();
    if (strcmp(request, "remove") == 0) remove(receive_text());
    if (strcmp(request, "duplicate") == 0) duplicate();
    if (strcmp(request, "finish") == 0) {
      receive_contents(stderr);
      return receive_number();
    }
  }
  return 1;
}
