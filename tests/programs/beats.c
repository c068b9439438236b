/* Loops that wake every millisecond. Run as `beats CASE`. */
#include "common.h"
#include <pthread.h>
#include <signal.h>
#include <sys/timerfd.h>

static volatile int asked, answered;
static int ends[2];

static void sleeps(void)
{
	for (;;)
		usleep(1000);
}

static void polls(void)
{
	while (!poll(&(struct pollfd){ ends[0], POLLIN }, 1, 1))
		time(NULL);
}

static void timer(void)
{
	uint64_t expiries;
	int file = timerfd_create(CLOCK_MONOTONIC, 0);
	timerfd_settime(file, 0, &(struct itimerspec){ { 0, 1000000 }, { 0, 1000000 } }, NULL);
	for (;;)
		MUST(read(file, &expiries, 8) == 8);
}

static void ring(int number)
{
}

static void alarms(void)
{
	signal(SIGALRM, ring);
	ualarm(1000, 1000);
	for (;;)
		pause();
}

static void *answer(void *unused)
{
	while (!asked)
		usleep(1000);
	answered = 1;
	return unused;
}

static void asks(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, answer, NULL);
	sleep(600);
	asked = 1;
	usleep(2000);
	MUST(answered);
}

static void counts(void)
{
	time_t began = time(NULL);
	for (int round = 0; round < 400; round++)
		usleep(1000);
	MUST(time(NULL) == began);
}

static void talks(void)
{
	time_t began = time(NULL);
	for (char byte = 0; time(NULL) == began; answered++) {
		usleep(1000);
		MUST(write(ends[1], &byte, 1) == 1 && read(ends[0], &byte, 1) == 1);
	}
	MUST(answered > 900);
}

int main(int argc, char **argv)
{
	MUST(pipe(ends) == 0);
#define CASE(name) if (!strcmp(argv[1], #name)) return name(), 0
	CASE(sleeps); CASE(polls); CASE(timer); CASE(alarms); CASE(asks); CASE(counts); CASE(talks);
	return 2;
}
