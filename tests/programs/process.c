/* What a process may do besides verbs. Usage: process CASE ADDRESS. Exits with 0 if all was well. */
#include "common.h"
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>

static const char *ip;
static struct end server, client;
static volatile sig_atomic_t signals;

static void count_signal(int number) { signals++; }

static void connect_both(void)
{
	start_listening(&server, ip);
	resolve(&client, ip);
	MUST(rdma_connect(client.id, retries(7)) == 0);
	take_request(&server);
	MUST(rdma_accept(server.id, retries(7)) == 0);
	await(client.channel, RDMA_CM_EVENT_ESTABLISHED);
	await(server.channel, RDMA_CM_EVENT_ESTABLISHED);
}

static void *echo(void *unused)
{
	for (int i = 0; i < 50; i++) {
		complete(&server);
		receive_into(&server, 0);
		memcpy(server.slots[1], server.slots[0], SLOT);
		send_from(&server, server.mr, server.slots[1]);
		MUST(complete(&server).opcode == IBV_WC_SEND);
	}
	return NULL;
}

static void threads(void)
{
	pthread_t other;
	connect_both();
	receive_into(&server, 0);
	pthread_create(&other, NULL, echo, NULL);
	for (int i = 0; i < 50; i++) {
		receive_into(&client, 1);
		sprintf(client.slots[0], "message %d", i);
		send_from(&client, client.mr, client.slots[0]);
		complete(&client), complete(&client);
		MUST(strcmp(client.slots[0], client.slots[1]) == 0);
		usleep(300); /* lets the echo's own completion come first */
	}
	pthread_join(other, NULL);
}

/* A child that ends takes nothing of its parent's with it. */
static void forks(void)
{
	connect_both();
	if (fork() == 0)
		_exit(0);
	wait(NULL);
	MUST(system("ibv_devices >/dev/null") == 0);
	receive_into(&server, 0);
	send_from(&client, client.mr, client.slots[0]);
	complete(&server);
}

/* The peer of a process that is killed gets a DREQ, and its port is free again. */
static void death(void)
{
	int ready[2];
	MUST(pipe(ready) == 0);
	pid_t child = fork();
	if (child == 0) {
		start_listening(&server, ip);
		MUST(write(ready[1], "r", 1) == 1);
		take_request(&server);
		MUST(rdma_accept(server.id, retries(7)) == 0);
		await(server.channel, RDMA_CM_EVENT_ESTABLISHED);
		MUST(write(ready[1], "r", 1) == 1);
		await(server.channel, RDMA_CM_EVENT_DISCONNECTED);
	}
	MUST(read(ready[0], &(char){ 0 }, 1) == 1);
	resolve(&client, ip);
	MUST(rdma_connect(client.id, retries(7)) == 0);
	await(client.channel, RDMA_CM_EVENT_ESTABLISHED);
	MUST(read(ready[0], &(char){ 0 }, 1) == 1);
	kill(child, SIGKILL);
	await(client.channel, RDMA_CM_EVENT_DISCONNECTED);
	start_listening(&server, ip);
}

/* A request comes between two listeners, and is rejected at once, as in Linux. */
static void relisten(void)
{
	start_listening(&server, ip);
	resolve(&client, ip);
	MUST(rdma_destroy_id(server.id) == 0);
	MUST(rdma_connect(client.id, retries(7)) == 0);
	await(client.channel, RDMA_CM_EVENT_REJECTED);
	start_listening(&server, ip);
	resolve(&client, ip);
	MUST(rdma_connect(client.id, retries(7)) == 0);
	take_request(&server);
}

static void *request_later(void *unused)
{
	while (signals < 3)
		usleep(10000);
	resolve(&client, ip);
	MUST(rdma_connect(client.id, retries(7)) == 0);
	return NULL;
}

/* A blocked call ends with EINTR, or goes on with SA_RESTART, and loses no event. */
static void interruptions(void)
{
	struct rdma_cm_event *event;
	struct sigaction action = { .sa_handler = count_signal };
	pthread_t other;
	sigset_t alarms;
	start_listening(&server, ip);
	sigaction(SIGALRM, &action, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 50000 }, { 0, 50000 } }, NULL);
	MUST(rdma_get_cm_event(server.channel, &event) == -1 && errno == EINTR && signals);
	action.sa_flags = SA_RESTART;
	sigaction(SIGALRM, &action, NULL);
	sigemptyset(&alarms), sigaddset(&alarms, SIGALRM);
	pthread_sigmask(SIG_BLOCK, &alarms, NULL);
	pthread_create(&other, NULL, request_later, NULL);
	pthread_sigmask(SIG_UNBLOCK, &alarms, NULL);
	await(server.channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	pthread_join(other, NULL);
}

static void *pester(void *target)
{
	for (;;) {
		pthread_kill(*(pthread_t *)target, SIGUSR1);
		usleep(200);
	}
	return NULL;
}

/* A command that ran twice would leave a second object behind, or fail the second time. */
static void storm(void)
{
	pthread_t self = pthread_self(), other;
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count_signal, .sa_flags = SA_RESTART }, NULL);
	pthread_create(&other, NULL, pester, &self);
	for (int i = 0; i < 500 || !signals; i++) {
		struct ibv_pd *pd = ibv_alloc_pd(context);
		struct ibv_mr *mr = ibv_reg_mr(pd, client.slots, SLOT, 0);
		MUST(mr && ibv_dereg_mr(mr) == 0 && ibv_dealloc_pd(pd) == 0);
	}
}

/* A device's number comes to stand for a pipe, while a copy keeps the device open. */
static void reuse_numbers(void)
{
	for (int way = 0; way < 3; way++) {
		int number = rdma_create_event_channel()->fd, ends[2];
		char data[24] = "no command";
		MUST(dup(number) >= 0 && pipe(ends) == 0);
		if (way == 0)
			MUST(dup2(ends[1], number) == number);
		else
			MUST(!(way == 1 ? close(number) : close_range(number, number, 0)) && fcntl(ends[1], F_DUPFD, number) == number);
		MUST(write(number, data, sizeof data) == sizeof data && read(ends[0], data, sizeof data) == sizeof data);
	}
}

static void descriptors(void)
{
	struct epoll_event event = { EPOLLIN };
	struct stat status;
	fd_set set;
	int epoll = epoll_create1(0);
	reuse_numbers();
	start_listening(&server, ip);
	int original = server.channel->fd;
	MUST((server.channel->fd = dup(original)) >= 0 && close(original) == 0);
	MUST(fstat(server.channel->fd, &status) == 0 && S_ISCHR(status.st_mode));
	MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, server.channel->fd, &event) == 0);
	MUST(epoll_wait(epoll, &event, 1, 20) == 0);
	resolve(&client, ip);
	MUST(rdma_connect(client.id, retries(7)) == 0);
	MUST(epoll_wait(epoll, &event, 1, 30000) == 1);
	FD_ZERO(&set);
	FD_SET(server.channel->fd, &set);
	MUST(select(server.channel->fd + 1, &set, NULL, NULL, &(struct timeval){ 0 }) == 1);
	take_request(&server);
	MUST(epoll_wait(epoll, &event, 1, 0) == 0);

	/* An event that nobody has read must not keep its CQ from being destroyed. */
	struct ibv_comp_channel *channel = ibv_create_comp_channel(server.id->verbs);
	struct ibv_cq *cq = ibv_create_cq(server.id->verbs, 4, NULL, channel, 0);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	struct ibv_qp *qp = ibv_create_qp(server.id->pd, &init);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	struct ibv_recv_wr wr = { 0 }, *bad;
	struct pollfd readable = { channel->fd, POLLIN };
	MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS) == 0);
	MUST(ibv_req_notify_cq(cq, 0) == 0 && ibv_post_recv(qp, &wr, &bad) == 0 && poll(&readable, 1, 0) == 0);
	attr.qp_state = IBV_QPS_ERR;
	MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE) == 0 && poll(&readable, 1, 30000) == 1);
	MUST(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(cq) == 0 && poll(&readable, 1, 0) == 0);
}

static int write_to(struct ibv_mr *target, long offset, int length)
{
	struct ibv_sge sge = { (uintptr_t)client.slots, length, client.mr->lkey };
	struct ibv_send_wr wr = {
		.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)target->addr + offset, target->rkey },
	}, *bad;
	struct ibv_wc wc;
	MUST(ibv_post_send(client.id->qp, &wr, &bad) == 0);
	while (ibv_poll_cq(client.cq, 1, &wc) == 0)
		;
	return wc.status;
}

static void bounds(void)
{
	static char page[256], zeros[256];
	connect_both();
	memset(client.slots, 0xff, sizeof(client.slots));
	struct ibv_mr *mr = ibv_reg_mr(server.id->pd, page + 100, 50, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	MUST(write_to(mr, 0, 50) == IBV_WC_SUCCESS && page[100] && page[149]);
	MUST(write_to(mr, 1, 50) == IBV_WC_REM_ACCESS_ERR);
	MUST(memcmp(page, zeros, 100) == 0 && memcmp(page + 150, zeros, 106) == 0);
}

static void unmapped(void)
{
	connect_both();
	void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = ibv_reg_mr(server.id->pd, page, 4096, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	munmap(page, 4096);
	printf("status %d\n", write_to(mr, 0, 64));
}

static void extended(void)
{
	struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
	MUST(ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){ .cqe = 4 }));
}

/* Waits for a completion that never comes, with other threads that wait for other things. */
static void *await_event(void *unused) { return await(server.channel, RDMA_CM_EVENT_DISCONNECTED); }

static void *await_async(void *unused)
{
	struct ibv_async_event event;
	ibv_get_async_event(server.id->verbs, &event);
	return NULL;
}

static void hang(void)
{
	pthread_t first, second;
	connect_both();
	pthread_create(&first, NULL, await_event, NULL);
	pthread_create(&second, NULL, await_async, NULL);
	puts("about to wait");
	complete(&client);
}

int main(int argc, char **argv)
{
#define CASE(name) if (strcmp(argv[1], #name) == 0) return name(), 0
	MUST(argc == 3);
	ip = argv[2];
	CASE(threads); CASE(forks); CASE(death); CASE(interruptions); CASE(storm); CASE(descriptors);
	CASE(bounds); CASE(unmapped); CASE(extended); CASE(hang); CASE(relisten);
	return 2;
}
