/* Signals and timeouts as Linux has them. It needs no device, so it also runs on Linux itself. */
#include "common.h"
#include <linux/futex.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/sendfile.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <sys/wait.h>

static const struct timespec moment = { 0, 50000000 };
static volatile int caught;
static int word;

static void count(int number)
{
	caught++;
}

static sigset_t *only(int number)
{
	static sigset_t set;
	sigemptyset(&set);
	sigaddset(&set, number);
	return &set;
}

#define LASTS(least, call) do { double began = seconds(); MUST(call); MUST(seconds() - began >= least); } while (0)

static void *wake(void *unused)
{
	while (syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1) != 1)
		usleep(1000);
	return NULL;
}

static void timeouts(void)
{
	int pair[2], timer = timerfd_create(CLOCK_MONOTONIC, 0), copy = dup(timer);
	struct itimerspec left;
	pthread_t thread;
	uint64_t expiries;
	LASTS(0.05, syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &moment) < 0 && errno == ETIMEDOUT);
	pthread_create(&thread, NULL, wake, NULL);
	MUST(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &(struct timespec){ 900 }) == 0);
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
	MUST(setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 0, 50000 }, 16) == 0);
	LASTS(0.04, read(pair[0], &expiries, 1) < 0 && errno == EAGAIN);
	LASTS(0.05, sigtimedwait(only(SIGUSR2), NULL, &moment) < 0 && errno == EAGAIN);
	timerfd_settime(timer, 0, &(struct itimerspec){ moment, moment }, NULL);
	close(timer);
	usleep(175000);
	MUST(read(copy, &expiries, 8) == 8 && expiries >= 3 && timerfd_gettime(copy, &left) == 0);
	MUST(syscall(SYS_read, copy, NULL, 8) < 0 && errno == EFAULT && read(copy, &expiries, 8) == 8);
	MUST(left.it_interval.tv_nsec == moment.tv_nsec && left.it_value.tv_nsec <= moment.tv_nsec);
}

static void masks(void)
{
	sigset_t none;
	struct epoll_event event;
	struct signalfd_siginfo info;
	sigemptyset(&none);
	sigprocmask(SIG_BLOCK, only(SIGUSR1), NULL);
	raise(SIGUSR1);
	LASTS(0.05, ppoll(NULL, 0, &moment, only(SIGUSR1)) == 0 && !caught);
	MUST(ppoll(NULL, 0, NULL, &none) < 0 && errno == EINTR && caught == 1);
	raise(SIGUSR1);
	MUST(pselect(0, NULL, NULL, NULL, NULL, &none) < 0 && errno == EINTR && caught == 2);
	raise(SIGUSR1);
	MUST(epoll_pwait(epoll_create1(0), &event, 1, -1, &none) < 0 && errno == EINTR && caught == 3);
	if (fork() == 0)
		_exit((usleep(10000), kill(getppid(), SIGUSR1)));
	MUST(read(signalfd(-1, only(SIGUSR1), 0), &info, sizeof(info)) > 0 && info.ssi_signo == SIGUSR1);
}

static void stops(void)
{
	int status, child = fork();
	if (child == 0)
		_exit(nanosleep(&(struct timespec){ 0, 300000000 }, NULL) ? 1 : 7);
	usleep(10000);
	MUST(kill(child, SIGSTOP) == 0 && waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
	MUST(kill(child, SIGCONT) == 0 && waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 7);
}

/* A signal ends a call that waits, and no call that does not. */
static void storm(void)
{
	static char much[1 << 20];
	struct stat about;
	int ends[2], sink = open("/dev/null", O_WRONLY);
	MUST(pipe(ends) == 0);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 200 }, { 0, 200 } }, NULL);
	for (int i = 0; i < 2000; i++)
		MUST(stat("/", &about) == 0 && close(open("/", O_RDONLY)) == 0 && write(sink, much, 64) == 64);
	MUST(caught && write(ends[1], much, sizeof(much)) < sizeof(much));
	MUST(write(ends[1], much, 64) < 0 && errno == EINTR);
}

/* We do not play flock. */
static void locks(void)
{
	FILE *file = tmpfile();
	char path[64];
	sprintf(path, "/proc/%d/fd/%d", getpid(), fileno(file));
	MUST(flock(fileno(file), LOCK_EX) == 0);
	if (fork() == 0)
		exit(close(fileno(file)) || flock(open(path, O_RDONLY), LOCK_EX));
	usleep(50000);
	MUST(waitpid(-1, &word, WNOHANG) == 0 && flock(fileno(file), LOCK_UN) == 0 && wait(&word) > 0 && !word);
}

static void late_timers(void)
{
	struct itimerspec past = { moment };
	uint64_t expiries;
	timer_t timer;
	int file = timerfd_create(CLOCK_REALTIME, 0);
	clock_gettime(CLOCK_REALTIME, &past.it_value);
	past.it_value.tv_sec--;
	MUST(timerfd_settime(file, TFD_TIMER_ABSTIME, &past, NULL) == 0);
	MUST(readv(file, &(struct iovec){ &expiries, 8 }, 1) == 8 && expiries >= 21);
	sigprocmask(SIG_BLOCK, only(SIGRTMIN), NULL);
	MUST(timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_signo = SIGRTMIN }, &timer) == 0);
	timer_settime(timer, 0, &(struct itimerspec){ moment, moment }, NULL);
	usleep(175000);
	MUST(sigwaitinfo(only(SIGRTMIN), NULL) == SIGRTMIN && timer_getoverrun(timer) >= 2);
}

static void identities(void)
{
	struct signalfd_siginfo info;
	struct ucred peer;
	clockid_t clock;
	int pair[2], child;
	sigprocmask(SIG_BLOCK, only(SIGCHLD), NULL);
	if ((child = fork()) == 0)
		_exit(0);
	MUST(read(signalfd(-1, only(SIGCHLD), 0), &info, sizeof(info)) > 0 && info.ssi_pid == child);
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
	MUST(getsockopt(pair[0], SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }) == 0);
	MUST(peer.pid == getpid() && clock_getcpuclockid(getpid(), &clock) == 0);
}

static void credentials(void)
{
	struct { struct cmsghdr head; struct ucred who; } control = {
		{ CMSG_LEN(sizeof(struct ucred)), SOL_SOCKET, SCM_CREDENTIALS }, { getpid(), getuid(), getgid() },
	};
	struct msghdr message = { NULL, 0, &(struct iovec){ &word, 1 }, 1, &control, sizeof(control) };
	struct flock lock = { F_WRLCK };
	int pair[2], owner = getpid(), file = memfd_create("lock", 0), child, status;
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0 && fcntl(file, F_SETLK, &lock) == 0);
	MUST(setsockopt(pair[0], SOL_SOCKET, SO_PASSCRED, &(int){ 1 }, sizeof(int)) == 0);
	MUST(sendmsg(pair[1], &message, 0) == 1 && control.who.pid == getpid());
	MUST(recvmsg(pair[0], &message, 0) == 1 && control.who.pid == getpid());
	if ((child = fork()) == 0)
		_exit(write(pair[1], "x", 1) != 1 || fcntl(file, F_GETLK, &lock) || lock.l_pid != getppid());
	MUST(recvmsg(pair[0], &message, 0) == 1 && control.who.pid == child);
	MUST(wait(&status) == child && status == 0);
	MUST(ioctl(pair[0], FIOSETOWN, &owner) == 0 && fcntl(pair[0], F_GETOWN) == getpid());
	MUST(ioctl(pair[0], FIOGETOWN, &owner) == 0 && owner == getpid());
}

static void orphans(void)
{
	int ends[2], ready[2], signals[] = { SIGTERM, SIGKILL };
	MUST(pipe(ends) == 0 && pipe(ready) == 0);
	for (int i = 0; i < 2; i++) {
		if (fork() == 0) {
			if (fork() == 0 && !prctl(PR_SET_PDEATHSIG, signals[i]) && write(ready[1], "x", 1))
				pause();
			_exit(read(ready[0], &word, 1) != 1);
		}
		wait(NULL);
	}
	MUST(close(ends[1]) == 0 && read(ends[0], &word, 1) == 0);
	MUST(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0);
	if (fork() == 0)
		_exit(fork() ? 0 : usleep(10000));
	MUST(wait(NULL) > 0 && wait(NULL) > 0);
}

static void backlog(void)
{
	struct sockaddr_in at = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	int listener = socket(AF_INET, SOCK_STREAM, 0), client = 0;
	MUST(bind(listener, (void *)&at, sizeof(at)) == 0 && listen(listener, 1) == 0);
	getsockname(listener, (void *)&at, &(socklen_t){ sizeof(at) });
	for (int i = 0; i < 3; i++)
		if (fork() == 0 && (client = socket(AF_INET, SOCK_STREAM, 0)))
			_exit(connect(client, (void *)&at, sizeof(at)) || write(client, "x", 1) != 1);
	usleep(50000);
	for (int i = 0; i < 3; i++)
		MUST(read(accept(listener, NULL, NULL), &word, 1) == 1);
}

static void local_backlog(void)
{
	struct sockaddr_storage at = { AF_UNIX };
	socklen_t size = sizeof(at);
	int listener = socket(AF_UNIX, SOCK_STREAM, 0);
	MUST(bind(listener, (void *)&at, sizeof(at.ss_family)) == 0 && listen(listener, 0) == 0);
	getsockname(listener, (void *)&at, &size);
	for (int i = 0, child = fork(); i < 3; i++)
		if (child)
			MUST(usleep(10000) == 0 && accept(listener, NULL, NULL) >= 0);
		else
			MUST(connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&at, size) == 0);
}

static void whole_files(void)
{
	static char piece[1 << 16];
	int pair[2], file = memfd_create("file", 0), size = 1 << 20;
	MUST(ftruncate(file, size) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
	if (fork() == 0 && !close(pair[0]) && !usleep(10000))
		while (read(pair[1], piece, sizeof(piece)) > 0)
			continue;
	else
		MUST(sendfile(pair[0], file, NULL, 2 * size) == size);
}

static void counted_spin(void)
{
	long spins = 0;
	ualarm(100, 0);
	while (!caught)
		MUST(++spins < 500000000);
}

static void idle_spin(void)
{
	ualarm(100, 0);
	while (!caught)
		continue;
}

static void spin_under_a_lock(void)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	ualarm(100, 0);
	for (int seen = 0; !seen; pthread_mutex_unlock(&lock))
		seen = !pthread_mutex_lock(&lock) && caught;
}

/* Their registers come back to the same state, but their memory does not. */
#define COUNTING(name, counter) \
	static void name(void) \
	{ \
		volatile long *heap = calloc(9, sizeof(long)); \
		(void)heap; \
		for (ualarm(100, 0); !caught; counter++) \
			__asm__ volatile("xor %%eax, %%eax" ::: "rax"); \
	}
static volatile long in_data;
static __thread volatile long in_thread;
COUNTING(counts_in_data, in_data)
COUNTING(counts_in_thread, in_thread)
COUNTING(counts_in_heap, heap[8])

static void exec_frees_a_robust_lock(void)
{
	pthread_mutex_t *lock = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pthread_mutexattr_t kind;
	pthread_mutexattr_init(&kind);
	pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(lock, &kind);
	volatile int *locked = (int *)(lock + 1);
	pid_t child = fork();
	if (!child) {
		*locked = !pthread_mutex_lock(lock);
		usleep(20000);
		execlp("sleep", "sleep", "30", NULL);
	}
	while (!*locked)
		usleep(1000);
	MUST(pthread_mutex_lock(lock) == EOWNERDEAD && waitpid(child, NULL, WNOHANG) == 0);
	kill(child, SIGKILL);
}

/* Neither loop ever comes back to a state that it had. */
static void odd_spins(void)
{
	ualarm(200000, 0);
	for (int pauses = 1; !caught; pauses += pauses < 999)
		for (int i = 0; i < pauses; i++)
			__builtin_ia32_pause();
	ualarm(200000, 0);
	for (volatile unsigned chance = 1; caught < 2;)
		chance = chance * 69069 + 1;
}

static pthread_spinlock_t spin_lock;
static pthread_mutex_t mutex;

static void take(int kind, int on)
{
	if (kind == 0)
		(on ? pthread_mutex_lock : pthread_mutex_unlock)(&mutex);
	else if (kind == 1 && on)
		while (pthread_spin_trylock(&spin_lock))
			sched_yield();
	else
		(on ? pthread_spin_lock : pthread_spin_unlock)(&spin_lock);
}

/* It makes calls only while it holds the lock, or none at all. */
static void *hog(void *kind)
{
	for (int done = 0; !done; take((long)kind, 0)) {
		take((long)kind, 1);
		if ((long)kind < 3)
			seconds();
		for (volatile int i = 0; i < 4; i++)
			done = caught;
	}
	return NULL;
}

static void hogged_locks(void)
{
	pthread_t thread;
	pthread_spin_init(&spin_lock, 0);
	for (long kind = 0; kind < 4; kind++, caught = 0) {
		pthread_create(&thread, NULL, hog, (void *)kind);
		usleep(100);
		take(kind, 1);
		caught = 1;
		take(kind, 0);
		pthread_join(thread, NULL);
	}
}

/* Linux uses no more of a set than the table of descriptors needs. */
static void wide_select(void)
{
	struct { fd_set set; char beyond[512]; } room = { 0 };
	memset(room.beyond, 0xff, sizeof(room.beyond));
	MUST(select(4096, &room.set, NULL, NULL, &(struct timeval){ 0, 1000 }) == 0);
	MUST(room.beyond[0] && room.beyond[383]);
}

static void odd_arguments(void)
{
	int pair[2], source = open("/dev/urandom", O_RDONLY);
	char *room = mmap(NULL, 2 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	MUST(munmap(room + (1 << 20), 1 << 20) == 0);
	MUST(syscall(SYS_read, source, room, 1 << 30) == 1 << 20);
	MUST(syscall(SYS_getrandom, room, 1 << 30, 0) == 1 << 20);
	MUST(syscall(SYS_read, source, NULL, -1L) < 0 && errno == EFAULT);
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
	MUST(setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ -1 }, 16) == 0);
	MUST(read(pair[0], room, 1) < 0 && errno == EAGAIN);
}

static void file_signals(void)
{
	int pair[2];
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
	sigprocmask(SIG_BLOCK, only(SIGIO), NULL);
	MUST(fcntl(pair[0], F_SETOWN, getpid()) == 0 && fcntl(pair[0], F_GETOWN) == getpid());
	MUST(fcntl(pair[0], F_SETOWN_EX, &(struct f_owner_ex){ F_OWNER_TID, gettid() }) == 0);
	MUST(fcntl(pair[0], F_SETFL, O_ASYNC) == 0);
	if (fork() == 0) {
		nanosleep(&moment, NULL);
		_exit(write(pair[1], "?", 1) != 1 || read(pair[1], &word, 1) != 1);
	}
	MUST(sigtimedwait(only(SIGIO), NULL, &(struct timespec){ 30 }) == SIGIO);
	MUST(write(pair[0], "!", 1) == 1 && wait(NULL) > 0);
}

/* Gives a socket on which a byte comes after two signals that are ignored. */
static int after_ignored_signals(const char *first)
{
	int pair[2];
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0 && write(pair[1], first, strlen(first)) >= 0);
	signal(SIGUSR2, SIG_IGN);
	if (fork() == 0) {
		nanosleep(&moment, NULL);
		kill(getppid(), SIGCHLD);
		kill(getppid(), SIGUSR2);
		nanosleep(&moment, NULL);
		_exit(write(pair[1], "b", 1) != 1);
	}
	return pair[0];
}

static void undisturbed_transfer(void)
{
	static char sent[1 << 20], got[1 << 20];
	struct iovec halves[] = { { sent, 1 << 19 }, { sent + (1 << 19), 1 << 19 } };
	int pair[2], status, child;
	MUST(recv(after_ignored_signals("a"), &word, 2, MSG_WAITALL) == 2 && !memcmp(&word, "ab", 2));
	for (int i = 0; i < sizeof(sent); i++)
		sent[i] = i % 251;
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
	if ((child = fork()) == 0) {
		for (int at = 0; at < sizeof(got); at += 1 << 18) {
			nanosleep(&moment, NULL);
			kill(getppid(), SIGCHLD);
			MUST(recv(pair[1], got + at, 1 << 18, MSG_WAITALL) == 1 << 18);
		}
		nanosleep(&moment, NULL);
		kill(getppid(), SIGCHLD);
		nanosleep(&moment, NULL);
		kill(getppid(), SIGALRM);
		nanosleep(&moment, NULL);
		_exit(memcmp(sent, got, sizeof(got)) != 0);
	}
	MUST(writev(pair[0], halves, 2) == sizeof(sent));
	/* A signal that is caught still ends it. */
	MUST((word = write(pair[0], sent, sizeof(sent))) > 0 && word < sizeof(sent) && caught == 1);
	MUST(waitpid(child, &status, 0) == child && status == 0);
}

/* TCP waits for all that is peeked at, until its peer has finished or its timeout has passed. */
static void peeks(void)
{
	struct sockaddr_in at = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	int listener = socket(AF_INET, SOCK_STREAM, 0), ours = socket(AF_INET, SOCK_STREAM, 0), theirs;
	int all = MSG_WAITALL | MSG_PEEK, pair[2];
	char got[8];
	MUST(bind(listener, (void *)&at, sizeof(at)) == 0 && listen(listener, 1) == 0);
	getsockname(listener, (void *)&at, &(socklen_t){ sizeof(at) });
	MUST(connect(ours, (void *)&at, sizeof(at)) == 0 && (theirs = accept(listener, NULL, NULL)) > 0);
	if (fork() == 0) {
		for (char *next = "abc"; *next; next++) {
			MUST(write(theirs, next, 1) == 1);
			nanosleep(&moment, NULL);
			kill(getppid(), SIGCHLD);
			nanosleep(&moment, NULL);
		}
		_exit(read(theirs, got, 1) != 1 || nanosleep(&moment, NULL));
	}
	close(theirs);
	MUST(recv(ours, got, 2, all) == 2 && !memcmp(got, "ab", 2));
	setsockopt(ours, SOL_SOCKET, SO_PEEK_OFF, &(int){ 0 }, 4); /* TCP has it from Linux 6.9 on */
	MUST(recv(ours, got, 3, all) == 3 && !memcmp(got, "abc", 3));
	setsockopt(ours, SOL_SOCKET, SO_PEEK_OFF, &(int){ -1 }, 4);
	MUST(recv(ours, got, 4, all | MSG_DONTWAIT) == 3);
	MUST(setsockopt(ours, SOL_SOCKET, SO_RCVTIMEO_NEW, &(struct timeval){ 0, 50000 }, 16) == 0);
	LASTS(0.04, recv(ours, got, 4, all) == 3);
	MUST(setsockopt(ours, SOL_SOCKET, SO_RCVTIMEO_NEW, &(struct timeval){ 0 }, 16) == 0);
	LASTS(0.05, write(ours, "!", 1) == 1 && recv(ours, got, 4, all) == 3);
	MUST(recv(ours, got, 8, MSG_WAITALL) == 3 && !memcmp(got, "abc", 3));
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0 && write(pair[1], "a", 1) == 1);
	MUST(recv(pair[0], got, 2, all) == 1);
}

static void undisturbed_epoll(void)
{
	struct epoll_event event = { EPOLLIN };
	int loop = epoll_create1(0);
	MUST(epoll_ctl(loop, EPOLL_CTL_ADD, after_ignored_signals(""), &event) == 0);
	MUST(epoll_wait(loop, &event, 1, -1) == 1);
	/* A timeout ends although such signals keep coming. */
	int parent = getpid(), child = fork();
	while (child == 0 && kill(parent, SIGCHLD) == 0)
		usleep(5000);
	MUST(epoll_wait(epoll_create1(0), &event, 1, 100) == 0);
	MUST(sigtimedwait(only(SIGUSR1), NULL, &moment) < 0 && errno == EAGAIN);
	kill(child, SIGKILL);
}

static void *read_word(void *number)
{
	return (void *)read((long)number, &word, sizeof(word));
}

static void *write_much(void *number)
{
	static char much[1 << 20];
	return (void *)(long)(write((long)number, much, sizeof(much)) > 0);
}

static void *accept_none(void *number)
{
	return (void *)(long)(accept((long)number, NULL, NULL) < 0 ? errno : 0);
}

static void *await_event(void *number)
{
	return (void *)(long)epoll_wait((long)number, &(struct epoll_event){ 0 }, 1, -1);
}

static pthread_t blocked(void *(*call)(void *), long number)
{
	pthread_t thread;
	pthread_create(&thread, NULL, call, (void *)number);
	nanosleep(&moment, NULL);
	return thread;
}

static long result_of(pthread_t thread)
{
	void *result;
	pthread_join(thread, &result);
	return (long)result;
}

static void closed_under_a_call(void)
{
	int pair[2], other[2], loop;
	pthread_t thread;
	MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
	thread = blocked(read_word, pair[0]);
	MUST(shutdown(pair[0], SHUT_RDWR) == 0 && close(pair[0]) == 0 && result_of(thread) == 0);

	MUST(pipe(pair) == 0);
	thread = blocked(read_word, pair[0]);
	MUST(close(pair[0]) == 0 && pipe(other) == 0 && other[0] == pair[0]);
	MUST(write(other[1], "a", 1) == 1 && write(pair[1], "bc", 2) == 2 && result_of(thread) == 2);
	signal(SIGPIPE, SIG_IGN);
	MUST(write(pair[1], "d", 1) < 0 && errno == EPIPE);

	MUST(pipe(pair) == 0);
	thread = blocked(write_much, pair[1]);
	MUST(close(pair[1]) == 0);
	long total = 0, got;
	for (char some[1 << 16]; (got = read(pair[0], some, sizeof(some))) > 0;)
		total += got;
	MUST(total == 1 << 20 && result_of(thread) == 1);

	MUST(pipe(pair) == 0);
	sigaction(SIGPIPE, &(struct sigaction){ .sa_handler = count }, NULL);
	thread = blocked(write_much, pair[1]);
	MUST(close(pair[1]) == 0 && close(pair[0]) == 0 && result_of(thread) == 1 && caught == 1);

	int listener = socket(AF_INET, SOCK_STREAM, 0);
	MUST(bind(listener, address("127.0.0.1", 0), 16) == 0 && listen(listener, 1) == 0);
	thread = blocked(accept_none, listener);
	MUST(shutdown(listener, SHUT_RDWR) == 0 && close(listener) == 0 && result_of(thread) == EINVAL);

	MUST(pipe(pair) == 0 && (loop = epoll_create1(0)) > 0);
	MUST(epoll_ctl(loop, EPOLL_CTL_ADD, pair[0], &(struct epoll_event){ EPOLLIN }) == 0);
	thread = blocked(await_event, loop);
	MUST(close(loop) == 0 && write(pair[1], "e", 1) == 1 && result_of(thread) == 1);
}

static void tcp_pair(int *pair)
{
	struct sockaddr *at = address("127.0.0.1", 0);
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	MUST(bind(listener, at, 16) == 0 && listen(listener, 1) == 0);
	MUST(getsockname(listener, at, &(socklen_t){ 16 }) == 0);
	MUST(connect(pair[0] = socket(AF_INET, SOCK_STREAM, 0), at, 16) == 0);
	pair[1] = accept(listener, NULL, NULL);
}

static void tcp_options(void)
{
	static char some[1 << 20];
	int pair[2];
	for (int reads = 0; reads < 2; reads++) {
		tcp_pair(pair);
		setsockopt(pair[reads], SOL_SOCKET, reads ? SO_RCVBUF : SO_SNDBUF, &(int){ 4096 }, sizeof(int));
		pthread_t thread = blocked(write_much, pair[0]);
		MUST(recv(pair[1], some, sizeof(some), MSG_WAITALL) == sizeof(some) && result_of(thread));
	}
	tcp_pair(pair);
	for (int i = 0; i < 40; i++) {
		setsockopt(pair[i % 2], SOL_TCP, TCP_NODELAY, &(int){ 0 }, sizeof(int));
		MUST(write(pair[i % 2], "a", 1) == 1 && write(pair[i % 2], "b", 1) == 1);
		MUST(recv(pair[1 - i % 2], some, 2, MSG_WAITALL) == 2);
	}
}

static void *own_core(void *unused)
{
	return (void *)(long)sched_getcpu();
}

static void pinned(void)
{
	cpu_set_t all, one;
	MUST(sched_getaffinity(0, sizeof(all), &all) == 0);
	for (int core = 0; core < CPU_SETSIZE; core++) {
		CPU_ZERO(&one);
		CPU_SET(core, &one);
		if (CPU_ISSET(core, &all) && sched_setaffinity(0, sizeof(one), &one) == 0)
			MUST(sched_getcpu() == core && result_of(blocked(own_core, 0)) == core);
	}
}

static void *spin_on_cpu_timers(void *done)
{
	const struct itimerval once = { { 0 }, { 2 } }, often = { { 0, 20000 }, { 0, 20000 } };
	timer_t timer;
	MUST(setitimer(ITIMER_VIRTUAL, &once, NULL) == 0 && sleep(3) == 0 && !caught);
	while (!caught)
		;
	MUST(setitimer(ITIMER_PROF, &often, NULL) == 0);
	while (caught < 4)
		sched_yield();
	MUST(setitimer(ITIMER_PROF, &(struct itimerval){ 0 }, NULL) == 0);
	MUST(write((long)done, "x", 1) == 1 && timer_create(CLOCK_PROCESS_CPUTIME_ID, NULL, &timer) == 0);
	caught = 0;
	MUST(timer_settime(timer, 0, &(struct itimerspec){ { 0 }, moment }, NULL) == 0);
	MUST(usleep(100000) == 0 && !caught);
	while (!caught)
		;
	return NULL;
}

static void cpu_timers(void)
{
	int ends[2];
	pthread_t thread;
	signal(SIGVTALRM, count);
	signal(SIGPROF, count);
	MUST(pipe(ends) == 0 && !pthread_create(&thread, NULL, spin_on_cpu_timers, (void *)(long)ends[1]));
	MUST(poll(&(struct pollfd){ ends[0], POLLIN }, 1, -1) == 1 && !result_of(thread));
}

static void *become_true(void *unused)
{
	execlp("true", "true", NULL);
	abort();
}

static void exec_from_a_thread(void)
{
	pthread_t thread;
	MUST(system("exit 3") == 3 << 8);
	pthread_create(&thread, NULL, wake, NULL);
	pthread_create(&thread, NULL, become_true, NULL);
	pause();
}

static void asks_for_a_tracer(void)
{
	int status;
	if (!fork())
		exit(ptrace(PTRACE_TRACEME, 0, 0, 0) ? errno : 0);
	MUST(wait(&status) > 0 && status == 0);
}

int main(int argc, char **argv)
{
	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count }, NULL);
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count }, NULL);
#define CASE(name) if (!strcmp(argv[1], #name)) return name(), 0
	CASE(timeouts); CASE(masks); CASE(stops); CASE(storm); CASE(locks); CASE(exec_from_a_thread);
	CASE(late_timers); CASE(identities); CASE(orphans); CASE(backlog); CASE(odd_spins);
	CASE(hogged_locks); CASE(whole_files); CASE(local_backlog); CASE(counted_spin);
	CASE(wide_select); CASE(odd_arguments); CASE(file_signals);
	CASE(undisturbed_transfer); CASE(undisturbed_epoll); CASE(peeks);
	CASE(closed_under_a_call); CASE(credentials); CASE(cpu_timers); CASE(tcp_options); CASE(pinned);
	CASE(idle_spin); CASE(counts_in_data); CASE(counts_in_thread); CASE(counts_in_heap);
	CASE(spin_under_a_lock); CASE(exec_frees_a_robust_lock); CASE(asks_for_a_tracer);
	return 2;
}
