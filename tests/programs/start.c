/* Does something as it starts that a fork of it might not have, and then shows whether it has. */
#include "common.h"
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <x86intrin.h>

static pthread_mutex_t lock;
static int *page;

static void *take_over(void *unused)
{
	MUST(pthread_mutex_lock(&lock) == EOWNERDEAD);
	puts("the owner has died");
	exit(0);
}

static void hold(int type, int robust)
{
	pthread_mutexattr_t kind;
	pthread_mutexattr_init(&kind);
	pthread_mutexattr_settype(&kind, type);
	pthread_mutexattr_setrobust(&kind, robust);
	MUST(!pthread_mutex_init(&lock, &kind) && !pthread_mutex_lock(&lock));
}

int main(int argc, char **argv)
{
	struct timespec began, now;
	pthread_t thread;
	long chance;
	int file = -1;
	char byte = 0;
#define IS(name) !strcmp(argv[1], #name)
	MUST(getrandom(&chance, sizeof chance, 0) == sizeof chance);
	clock_gettime(CLOCK_MONOTONIC, &began);
	page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | (IS(shared) ? MAP_SHARED : MAP_PRIVATE), -1, 0);
	*page = 1;
	if (IS(recursive))
		hold(PTHREAD_MUTEX_RECURSIVE, PTHREAD_MUTEX_STALLED);
	if (IS(robust))
		hold(PTHREAD_MUTEX_NORMAL, PTHREAD_MUTEX_ROBUST);
	if (IS(wiped))
		madvise(page, 4096, MADV_WIPEONFORK);
	if (IS(nonblocking))
		fcntl(0, F_SETFL, O_NONBLOCK);
	if (IS(redirected))
		dup2(1, 2);
	while (IS(churn))
		munmap(mmap(NULL, 4096, PROT_READ, MAP_ANONYMOUS | MAP_PRIVATE, -1, 0), 4096);
	if (IS(thread))
		pthread_create(&thread, NULL, (void *(*)(void *))getpid, NULL), pthread_join(thread, NULL);
	if (IS(fork) && !fork())
		return 0;
	if (IS(offer))
		MUST(shmget(atoi(argv[2]), 1, IPC_CREAT | IPC_EXCL | 0600) >= 0);
	if (IS(join)) {
		int segment;
		while ((segment = shmget(atoi(argv[2]), 1, 0)) < 0)
			chance++;
		shmctl(segment, IPC_RMID, NULL);
	}
	if (IS(list)) {
		DIR *folder = opendir(argv[2]);
		while (readdir(folder))
			byte++;
		closedir(folder);
		MUST(byte == 3);
	}
	if (IS(open) || IS(read))
		file = open(argv[2], O_RDONLY);
	if (IS(read))
		read(file, &byte, 1), close(file), file = -1;

	printf("%d %ld %lx %lx %p\n", getpid(), began.tv_nsec, chance, *(long *)getauxval(AT_RANDOM), &now);

	clock_gettime(CLOCK_MONOTONIC, &now);
	MUST(now.tv_sec > began.tv_sec || now.tv_nsec > began.tv_nsec);
	if (file >= 0)
		read(file, &byte, 1);
	printf("%d %d %llu byte=%c\n", ++*page, fcntl(0, F_GETFL) & O_NONBLOCK, __rdtsc(), byte ?: '-');
	fputs("on the errors' stream\n", stderr);
	if (IS(recursive))
		MUST(pthread_mutex_unlock(&lock) == 0);
	if (IS(robust)) {
		pthread_create(&thread, NULL, take_over, NULL);
		pthread_exit(NULL);
	}
	signal(SIGUSR1, SIG_IGN);
	MUST(getpgrp() == getpid() && kill(0, SIGUSR1) == 0 && system("exit 3") == 3 << 8);
	return 0;
}
