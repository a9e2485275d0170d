/* A library for LD_PRELOAD, which logs what a program reads, looks for and writes into the file $KBUILD_TRACE.
 *
 * An entry is a letter, a path or a name, and a zero byte. workspace/steps/trace.py says what the letters mean.
 * The headers that declare the wrapped functions are left out, because their declarations vary between versions of glibc.
 */
#define _GNU_SOURCE
#include <asm/fcntl.h>
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/syscall.h>

#define CURRENT_FOLDER -100 /* This is AT_FDCWD. */
#define LONGEST_PATH 4096

extern char **environ;
long syscall(long number, ...);
int snprintf(char *text, size_t room, const char *format, ...);

static char *value_of(const char *name) {
  size_t length = strlen(name);
  for (char **variable = environ; variable && *variable; variable++) {
    if (strncmp(*variable, name, length) == 0 && (*variable)[length] == '=') return *variable + length + 1;
  }
  return NULL;
}

/* The log is opened for each entry, because a program may close descriptors that it does not know of. */
static void log_entry(char letter, const char *folder, const char *name) {
  const char *log = value_of("KBUILD_TRACE");
  if (!log) return;
  char entry[2 * LONGEST_PATH + 3];
  int length = snprintf(entry, sizeof entry, "%c%s%s%.4096s", letter, folder, *folder ? "/" : "", name) + 1;
  long file = syscall(SYS_openat, CURRENT_FOLDER, log, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  /* A log with a gap would give a wrong key, so an entry that cannot be written takes the whole log with it. */
  if (syscall(SYS_write, file, entry, length) != length) {
    syscall(SYS_unlinkat, CURRENT_FOLDER, log, 0);
    syscall(SYS_symlinkat, "/dev/null", CURRENT_FOLDER, log);
  }
  syscall(SYS_close, file);
}

static void log_path(char letter, long base, long path) {
  const char *name = (const char *)path;
  if (!name || !*name) return;
  int error = errno;
  char folder[LONGEST_PATH] = "", link[32];
  if (name[0] != '/' && (int)base == CURRENT_FOLDER) {
    syscall(SYS_getcwd, folder, sizeof folder);
  } else if (name[0] != '/') {
    snprintf(link, sizeof link, "/proc/self/fd/%d", (int)base);
    syscall(SYS_readlinkat, CURRENT_FOLDER, link, folder, sizeof folder - 1);
  }
  log_entry(letter, folder, name);
  errno = error;
}

static char after_open(int result, long flags) { return result < 0 ? 's' : (flags & O_ACCMODE) == O_RDONLY ? 'r' : 'w'; }

static char after_fopen(void *result, long mode) { return !result ? 's' : strpbrk((char *)mode, "wa+") ? 'w' : 'r'; }

/* On x86-64 and on Arm, every argument of these functions is passed in a register, whatever its type. */
#define WRAP(type, name, letter, base, path)                \
  type name(long a, long b, long c, long d, long e) {       \
    static type (*real)(long, long, long, long, long);      \
    if (!real) real = dlsym(RTLD_NEXT, #name);              \
    type result = real(a, b, c, d, e);                      \
    log_path(letter, base, path);                           \
    return result;                                          \
  }
#define WRAP_BOTH(type, name, ...) WRAP(type, name, __VA_ARGS__) WRAP(type, name##64, __VA_ARGS__)

WRAP_BOTH(int, open, after_open(result, b), CURRENT_FOLDER, a)
WRAP(int, __open_2, after_open(result, b), CURRENT_FOLDER, a)
WRAP(int, __open64_2, after_open(result, b), CURRENT_FOLDER, a)
WRAP_BOTH(int, openat, after_open(result, c), a, b)
WRAP(int, __openat_2, after_open(result, c), a, b)
WRAP(int, __openat64_2, after_open(result, c), a, b)
WRAP_BOTH(void *, fopen, after_fopen(result, b), CURRENT_FOLDER, a)
WRAP_BOTH(void *, freopen, after_fopen(result, b), CURRENT_FOLDER, a)
WRAP_BOTH(int, creat, 'w', CURRENT_FOLDER, a)
WRAP_BOTH(int, mkstemp, 'w', CURRENT_FOLDER, a)
WRAP_BOTH(int, mkstemps, 'w', CURRENT_FOLDER, a)
WRAP(int, rename, 'w', CURRENT_FOLDER, b)
WRAP_BOTH(int, stat, 's', CURRENT_FOLDER, a)
WRAP_BOTH(int, lstat, 's', CURRENT_FOLDER, a)
WRAP_BOTH(int, fstatat, 's', a, b)
WRAP_BOTH(int, __xstat, 's', CURRENT_FOLDER, b)
WRAP_BOTH(int, __lxstat, 's', CURRENT_FOLDER, b)
WRAP_BOTH(int, __fxstatat, 's', b, c)
WRAP(int, statx, 's', a, b)
WRAP(int, access, 's', CURRENT_FOLDER, a)
WRAP(int, faccessat, 's', a, b)
WRAP(void *, opendir, 'd', CURRENT_FOLDER, a)

char *getenv(const char *name) {
  int error = errno;
  log_entry('e', "", name);
  errno = error;
  return value_of(name);
}

__attribute__((constructor)) static void log_program(void) {
  char program[LONGEST_PATH] = "";
  syscall(SYS_readlinkat, CURRENT_FOLDER, "/proc/self/exe", program, sizeof program - 1);
  log_entry('x', "", program);
}
