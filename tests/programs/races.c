/* Races that a loss does not show. Run as `races NAME server|client ADDRESS [fixed]`. */
#include "common.h"
#include <pthread.h>
#include <semaphore.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/sem.h>

static struct ibv_comp_channel *channel;

static void connect_to(struct end *end, const char *ip)
{
	resolve(end, ip);
	MUST(rdma_connect(end->id, retries(7)) == 0);
	await(end->channel, RDMA_CM_EVENT_ESTABLISHED);
}

static void quiet_server(struct end *end, const char *ip, int fixed)
{
	start_listening(end, ip);
	take_request(end);
	receive_into(end, 0);
	MUST(rdma_accept(end->id, retries(7)) == 0);
	complete(end);
}

/* It spins for a while, and then sleeps with no last look at its CQ. */
static void adaptive(struct end *end, const char *ip, int fixed)
{
	struct ibv_wc wc;
	void *context;
	resolve(end, ip);
	rdma_destroy_qp(end->id);
	MUST(channel = ibv_create_comp_channel(end->id->verbs));
	MUST(end->cq = ibv_create_cq(end->id->verbs, 16, NULL, channel, 0));
	struct ibv_qp_init_attr attr = { .send_cq = end->cq, .recv_cq = end->cq, .qp_type = IBV_QPT_RC, .cap = { 8, 8, 1, 1 } };
	MUST(rdma_create_qp(end->id, NULL, &attr) == 0 && rdma_connect(end->id, retries(7)) == 0);
	await(end->channel, RDMA_CM_EVENT_ESTABLISHED);
	send_from(end, end->mr, end->slots[0]);
	for (int spins = 0; spins < 12; spins++)
		if (ibv_poll_cq(end->cq, 1, &wc))
			return;
	MUST(ibv_req_notify_cq(end->cq, 0) == 0);
	if (!(fixed && ibv_poll_cq(end->cq, 1, &wc)))
		MUST(ibv_get_cq_event(channel, &end->cq, &context) == 0);
}

/* The sender takes it for granted that its helper has started by the time that the send is done. */
static volatile int started;
static sem_t has_started;

static void *helper(void *unused)
{
	started = 1;
	sem_post(&has_started);
	return NULL;
}

static void slow_start(struct end *end, const char *ip, int fixed)
{
	pthread_t thread;
	sem_init(&has_started, 0, 0);
	MUST(pthread_create(&thread, NULL, helper, NULL) == 0);
	connect_to(end, ip);
	send_from(end, end->mr, end->slots[0]);
	complete(end);
	if (fixed)
		sem_wait(&has_started);
	MUST(started);
}

/* The length goes over TCP, and the receiver expects it to be there before the data. */
static void two_ways_server(struct end *end, const char *ip, int fixed)
{
	char length[2];
	int listener = socket(AF_INET, SOCK_STREAM, 0), side;
	start_listening(end, ip);
	MUST(bind(listener, address(ip, PORT), 16) == 0 && listen(listener, 1) == 0);
	take_request(end);
	receive_into(end, 0);
	MUST(rdma_accept(end->id, retries(7)) == 0 && (side = accept(listener, NULL, NULL)) >= 0);
	complete(end);
	MUST(recv(side, length, 2, fixed ? MSG_WAITALL : MSG_DONTWAIT) == 2 && !memcmp(length, "64", 2));
	MUST(read(side, length, 1) == 0);
}

static void two_ways(struct end *end, const char *ip, int fixed)
{
	int side = socket(AF_INET, SOCK_STREAM, 0);
	connect_to(end, ip);
	MUST(connect(side, address(ip, PORT), 16) == 0);
	MUST(write(side, "6", 1) == 1 && send(side, "4", 1, 0) == 1 && shutdown(side, SHUT_WR) == 0);
	close(side);
	puts("told");
	send_from(end, end->mr, end->slots[0]);
	complete(end);
}

static void echo_server(struct end *end, const char *ip, int fixed)
{
	start_listening(end, ip);
	take_request(end);
	receive_into(end, 0);
	MUST(rdma_accept(end->id, retries(0)) == 0);
	for (int i = 0; i < 4; i++) {
		while (complete(end).opcode != IBV_WC_RECV)
			;
		receive_into(end, 0);
		send_from(end, end->mr, end->slots[1]);
	}
	complete(end);
	sleep(2);
}

/* Only its last send goes before the receive for the answer. */
static void farewell(struct end *end, const char *ip, int fixed)
{
	resolve(end, ip);
	MUST(rdma_connect(end->id, retries(0)) == 0);
	await(end->channel, RDMA_CM_EVENT_ESTABLISHED);
	for (int i = 0; i < 3 + fixed; i++) {
		receive_into(end, 0);
		send_from(end, end->mr, end->slots[1]);
		complete(end), complete(end);
	}
	if (!fixed) {
		send_from(end, end->mr, end->slots[1]);
		receive_into(end, 0);
		complete(end), complete(end);
	}
	sleep(1);
}

/* Run as `races announces HOW [fixed]`. It says that it is ready before it is. */
#define BY(name) (!strcmp(how, name))
static const char *how;
static int pair[2], epoll, semaphore;

static void *hears(void *unused)
{
	struct epoll_event event;
	if (BY("epoll_ctl"))
		MUST(epoll_wait(epoll, &event, 1, -1) == 1);
	else if (BY("semtimedop"))
		MUST(!semop(semaphore, &(struct sembuf){ 0, -1, 0 }, 1) && !semctl(semaphore, 0, IPC_RMID));
	else if (BY("flock"))
		MUST(!flock(open("lock", O_RDONLY), LOCK_EX));
	else if (BY("openat") || BY("rename"))
		while (access("ready", F_OK))
			usleep(300);
	else
		MUST(read(pair[0], &event, 1) == 0);
	MUST(started);
	return unused;
}

static void announces(int fixed)
{
	pthread_t thread;
	int lock = creat("lock", 0600);
	MUST(!flock(lock, LOCK_EX) && !socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
	epoll = epoll_create1(0);
	semaphore = BY("semtimedop") ? semget(IPC_PRIVATE, 1, 0600) : 0;
	MUST(!pthread_create(&thread, NULL, hears, NULL) && !usleep(1000));
	started = fixed;
	if (BY("close"))
		close(pair[1]);
	if (BY("shutdown"))
		shutdown(pair[1], SHUT_WR);
	if (BY("epoll_ctl"))
		epoll_ctl(epoll, EPOLL_CTL_ADD, pair[1], &(struct epoll_event){ EPOLLOUT });
	if (BY("semtimedop"))
		semop(semaphore, &(struct sembuf){ 0, 1, 0 }, 1);
	if (BY("flock"))
		flock(lock, LOCK_UN);
	if (BY("openat"))
		open("ready", O_CREAT | O_WRONLY, 0600);
	if (BY("rename"))
		rename("lock", "ready");
	started = 1;
	pthread_join(thread, NULL);
}

int main(int argc, char **argv)
{
	if (!strcmp(argv[1], "announces"))
		return how = argv[2], announces(argc > 3), 0;
	if (!strcmp(argv[1], "farewell"))
		return play(argc - 1, argv + 1, echo_server, farewell);
	if (!strcmp(argv[1], "two_ways"))
		return play(argc - 1, argv + 1, two_ways_server, two_ways);
	return play(argc - 1, argv + 1, quiet_server, strcmp(argv[1], "adaptive") ? slow_start : adaptive);
}
