/* `calls rate THREADS REGIONS ROUNDS` makes calls beside idle threads and regions.
 * `calls epoll server|client ADDRESS ROUNDS` echoes on 10 connections with 1,024 receives each. */
#include <arpa/inet.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))
enum { CONNECTIONS = 10, RECEIVES = 1024, SIZE = 64 };

static void *idle(void *unused)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
	for (pthread_mutex_lock(&lock);;)
		pthread_cond_wait(&never, &lock);
}

static void *new_page(void)
{
	return mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void rate(int threads, int regions, int rounds)
{
	struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
	struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, NULL, 0);
	pthread_t thread;
	while (--threads)
		MUST(pthread_create(&thread, NULL, idle, NULL) == 0);
	while (regions--)
		MUST(ibv_reg_mr(pd, new_page(), 4096, IBV_ACCESS_LOCAL_WRITE));
	usleep(1000);
	puts("begun");
	for (void *page; rounds--; munmap(page, 4096)) {
		MUST(ibv_dereg_mr(ibv_reg_mr(pd, page = new_page(), 4096, 0)) == 0);
		MUST(ibv_req_notify_cq(cq, 0) == 0 && usleep(1) == 0);
	}
	puts("ended");
}

static void echo(int is_server, char *ip, int rounds)
{
	static char slots[CONNECTIONS][RECEIVES][SIZE];
	struct rdma_cm_id *listener, *ids[CONNECTIONS];
	struct ibv_mr *mrs[CONNECTIONS];
	struct rdma_addrinfo *info, hints = { .ai_flags = is_server ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr attr = { .cap = { 8, RECEIVES, 1, 1, SIZE }, .sq_sig_all = 1 };
	struct epoll_event event;
	struct ibv_wc wc;
	int epoll = epoll_create1(0);
	MUST(rdma_getaddrinfo(ip, "7471", &hints, &info) == 0);
	MUST(!is_server || (rdma_create_ep(&listener, info, NULL, &attr) == 0 && rdma_listen(listener, 16) == 0));
	for (int i = 0; i < CONNECTIONS; i++) {
		struct ibv_qp_init_attr own = attr;
		MUST((is_server ? rdma_get_request(listener, &ids[i]) : rdma_create_ep(&ids[i], info, NULL, &own)) == 0);
		MUST(mrs[i] = rdma_reg_msgs(ids[i], slots[i], sizeof(slots[i])));
		for (int slot = 0; slot < RECEIVES; slot++)
			MUST(rdma_post_recv(ids[i], NULL, slots[i][slot], SIZE, mrs[i]) == 0);
		event = (struct epoll_event){ EPOLLIN, { .u32 = i } };
		MUST(epoll_ctl(epoll, EPOLL_CTL_ADD, ids[i]->recv_cq_channel->fd, &event) == 0);
		MUST(ibv_req_notify_cq(ids[i]->recv_cq, 0) == 0 && (is_server ? rdma_accept : rdma_connect)(ids[i], NULL) == 0);
	}
	for (int round = 0; round < rounds; round++) {
		struct rdma_cm_id *id = ids[round % CONNECTIONS];
		struct ibv_cq *cq;
		void *context;
		if (is_server) {
			MUST(epoll_wait(epoll, &event, 1, -1) == 1);
			MUST(ibv_get_cq_event((id = ids[event.data.u32])->recv_cq_channel, &cq, &context) == 0);
			MUST(ibv_req_notify_cq(cq, 0) == 0 && ibv_poll_cq(cq, 1, &wc) == 1);
		}
		MUST(rdma_post_send(id, NULL, "echo", 4, NULL, IBV_SEND_INLINE) == 0 && rdma_get_send_comp(id, &wc) == 1);
		MUST(is_server || rdma_get_recv_comp(id, &wc) == 1);
	}
}

int main(int argc, char **argv)
{
	if (argv[1][0] == 'r')
		rate(atoi(argv[2]), atoi(argv[3]), atoi(argv[4]));
	else
		echo(argv[2][0] == 's', argv[3], atoi(argv[4]));
	return 0;
}
