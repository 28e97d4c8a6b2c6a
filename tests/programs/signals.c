// Says what it may do: signal a thread of its own, signal its parent in each of three ways, and take a
// share of fs.aio-max-nr.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static volatile sig_atomic_t is_signalled;

static void note(int number) { is_signalled = number; }

static void *await_signal(void *unused) {
  for (int tries = 0; tries < 10000 && !is_signalled; tries++) usleep(1000);
  return unused;
}

static void report(const char *deed, int works) { printf("%s: %s\n", deed, works ? "yes" : "no"); }

int main(void) {
  pthread_t thread;
  signal(SIGRTMIN, note);
  pthread_create(&thread, NULL, await_signal, NULL);
  if (pthread_kill(thread, SIGRTMIN) == 0) pthread_join(thread, NULL);
  report("own thread", is_signalled);

  // Signal 0 is checked as any other, and never delivered.
  pid_t parent = getppid();
  report("kill", kill(parent, 0) == 0);
  report("tkill", syscall(SYS_tkill, parent, 0) == 0);
  report("tgkill", syscall(SYS_tgkill, parent, parent, 0) == 0);

  unsigned long context = 0;
  report("aio", syscall(SYS_io_setup, 1, &context) == 0);
  return 0;
}
