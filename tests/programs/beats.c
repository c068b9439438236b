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

static void arms(void)
{
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
	struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, channel, 0);
	while (!ibv_req_notify_cq(cq, 0) && !ibv_poll_cq(cq, 1, &(struct ibv_wc){ 0 }))
		poll(&(struct pollfd){ channel->fd, POLLIN }, 1, 1);
}

static void connects(void)
{
	struct sockaddr_in own = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	int deaf = socket(AF_INET, SOCK_STREAM, 0), caller;
	MUST(!bind(deaf, &own, sizeof(own)) && !getsockname(deaf, &own, &(socklen_t){ sizeof(own) }));
	while (connect(caller = socket(AF_INET, SOCK_STREAM, 0), &own, sizeof(own))) {
		close(caller);
		usleep(1000);
	}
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

/* Looks for its connection, and a lost REQ takes thousands of looks. */
static void awaits(const char *role, const char *ip)
{
	struct end end = { 0 };
	if (!strcmp(role, "server")) {
		start_listening(&end, ip);
		take_request(&end);
		MUST(rdma_accept(end.id, NULL) == 0);
	} else {
		resolve(&end, ip);
		MUST(rdma_connect(end.id, NULL) == 0);
	}
	while (!poll(&(struct pollfd){ end.channel->fd, POLLIN }, 1, 0))
		usleep(1000);
	await(end.channel, RDMA_CM_EVENT_ESTABLISHED);
}

int main(int argc, char **argv)
{
	if (argc == 3)
		return awaits(argv[1], argv[2]), 0;
	MUST(pipe(ends) == 0);
#define CASE(name) if (!strcmp(argv[1], #name)) return name(), 0
	CASE(sleeps); CASE(polls); CASE(timer); CASE(alarms); CASE(arms); CASE(connects);
	CASE(asks); CASE(counts); CASE(talks);
	return 2;
}
