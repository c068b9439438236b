/* Ways to crash, give up and hang. Run as `stuck CASE [fixed]`. A comment names each line that a
 * report must point at. */
#include "common.h"
#include <sys/wait.h>
#include <assert.h>
#include <limits.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/epoll.h>

static int fixed;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;

static struct ibv_cq *new_cq(void)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, 2048, NULL, channel, 0);
	MUST(cq);
	return cq;
}

static struct ibv_qp *initialised(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_INIT, .port_num = 1 };
	MUST(qp && !ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	return qp;
}

/* A QP in the error state completes whatever is posted, so no peer is needed. */
static struct ibv_qp *new_qp(struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 4, 1024, 1, 1 } };
	return initialised(ibv_create_qp(pd, &init));
}

static struct ibv_qp *flush(struct ibv_qp *qp, int completions)
{
	struct ibv_recv_wr wr = { 0 }, *bad;
	while (completions--)
		MUST(!ibv_post_recv(qp, &wr, &bad));
	MUST(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	return qp;
}

static void take_event(int acknowledge)
{
	struct ibv_cq *cq;
	void *context;
	MUST(!ibv_get_cq_event(channel, &cq, &context)); /* get-event */
	if (acknowledge)
		ibv_ack_cq_events(cq, 1);
}

static void *sleeper(void *unused)
{
	pause(); /* pause */
	return unused;
}

static void start(void *(*function)(void *), void *argument)
{
	pthread_t thread;
	MUST(!pthread_create(&thread, NULL, function, argument));
	usleep(1000);
}

static void store(int *volatile slot, int ticket)
{
	*slot = ticket; /* store */
}

static void crash(void)
{
	for (int i = 0; i < 3; i++)
		start(sleeper, NULL);
	store(NULL, 4711); /* crash */
}

static void jump(void)
{
	void (*volatile handler)(void) = NULL;
	handler(); /* jump */
	puts("back");
}

static int descend(int depth)
{
	volatile char room[10000] = { 1 };
	return depth < 0 ? 0 : descend(depth + 1) + room[0]; /* descend */
}

static void recurses(void) { descend(0); }

static void asserts(void)
{
	volatile int credits = -3;
	assert(credits >= 0); /* assert */
}

static void exits(void)
{
	volatile int verdict = 77;
	start(sleeper, NULL);
	exit(verdict - 74); /* exit */
}

static void spins(void)
{
	struct ibv_cq *cq = new_cq();
	struct ibv_wc wc;
	while (!ibv_poll_cq(cq, 1, &wc)); /* spin */
}

/* An event loop that takes one completion for each event. */
static void one_for_each(int timeout)
{
	struct ibv_cq *cq = new_cq();
	struct ibv_wc wc;
	struct epoll_event event = { EPOLLIN };
	int loop = epoll_create1(0);
	volatile int left = 3;

	MUST(!epoll_ctl(loop, EPOLL_CTL_ADD, channel->fd, &event) && !ibv_req_notify_cq(cq, 0));
	flush(new_qp(cq), left);
	while (left) {
		if (epoll_wait(loop, &event, 1, timeout)) /* epoll */
			take_event(1);
		MUST(!ibv_req_notify_cq(cq, 0)); /* arm */
		while (ibv_poll_cq(cq, 1, &wc) && --left && fixed); /* poll */
	}
}

static void undrained(void) { one_for_each(-1); }
static void patient(void) { one_for_each(100 * 1000); }

static void unarmed(void)
{
	struct ibv_cq *cq = new_cq();
	struct pollfd entry = { channel->fd, POLLIN };
	if (fixed)
		MUST(!ibv_req_notify_cq(cq, 0));
	flush(new_qp(cq), 1);
	poll(&entry, 1, -1); /* unarmed */
}

/* The next four wait for ever or for long with a completion in a CQ, through no fault of theirs. */
static void solicited(void)
{
	struct ibv_cq *cq = new_cq();
	flush(new_qp(cq), 1);
	MUST(!ibv_req_notify_cq(cq, 1));
	take_event(1);
}

static void lazy(void)
{
	flush(new_qp(new_cq()), 1);
	MUST(!ibv_req_notify_cq(new_cq(), 0));
	take_event(1);
}

static void *late_poller(void *cq)
{
	struct ibv_wc wc;
	sleep(100);
	exit(ibv_poll_cq(cq, 1, &wc) != 1);
}

static void helped(void)
{
	struct ibv_cq *cq = new_cq();
	flush(new_qp(cq), 1);
	MUST(!ibv_req_notify_cq(cq, 0));
	start(late_poller, cq);
	take_event(1);
}

static void idle(void)
{
	MUST(!ibv_req_notify_cq(new_cq(), 0));
	take_event(1);
}

static struct ibv_cq *cq_with_events(int events)
{
	struct ibv_cq *cq = new_cq();
	while (events--) {
		MUST(!ibv_req_notify_cq(cq, 0));
		MUST(!ibv_destroy_qp(flush(new_qp(cq), 1)));
	}
	return cq;
}

static void unacked_cq(void)
{
	struct ibv_cq *cq = cq_with_events(3);
	take_event(1);
	take_event(fixed); /* forgets */
	take_event(1);
	ibv_destroy_cq(cq); /* destroy-cq */
}

/* A destroy that came first would discard the event, and rightly return. */
static sem_t taken;

static void *never_acknowledges(void *unused)
{
	for (;;) {
		take_event(0);
		sem_post(&taken);
	}
	return unused;
}

static void unacked_by_a_thread(void)
{
	struct ibv_cq *cq = cq_with_events(1);
	sem_init(&taken, 0, 0);
	start(never_acknowledges, NULL);
	sem_wait(&taken);
	ibv_destroy_cq(cq);
}

static void *acknowledges_soon(void *cq)
{
	sleep(3);
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

static void handed_on(void)
{
	struct ibv_cq *cq = cq_with_events(1);
	take_event(0);
	start(acknowledges_soon, cq);
	ibv_destroy_cq(cq);
}

static void *late_acknowledger(void *cq)
{
	take_event(0);
	sem_post(&taken);
	sleep(100);
	ibv_ack_cq_events(cq, 1);
	return NULL;
}

static void acked_late(void)
{
	struct ibv_cq *cq = cq_with_events(1);
	sem_init(&taken, 0, 0);
	start(late_acknowledger, cq);
	sem_wait(&taken);
	ibv_destroy_cq(cq);
}

static void unacked_async(void)
{
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 4, 1 } });
	struct ibv_cq *cq = new_cq();
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	struct ibv_qp *qp = flush(initialised(ibv_create_qp(pd, &init)), 0);
	struct ibv_async_event event;

	MUST(!ibv_get_async_event(pd->context, &event)); /* get-async */
	if (fixed)
		ibv_ack_async_event(&event);
	ibv_destroy_qp(qp); /* destroy-qp */
}

static void unacked_cm(void)
{
	struct rdma_event_channel *events = rdma_create_event_channel();
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	MUST(!rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, address(getenv("RDMALAB_ADDRESS"), PORT), 1000));
	await(events, RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(!rdma_resolve_route(id, 1000));
	MUST(!rdma_get_cm_event(events, &event)); /* get-cm */
	if (fixed)
		rdma_ack_cm_event(event);
	rdma_destroy_id(id); /* destroy-id */
}

static void leaks(void)
{
	for (int i = 0; i < 5; i++) {
		struct ibv_cq *cq = new_cq();
		struct ibv_qp *qp = new_qp(cq);
		if (fixed)
			ibv_destroy_qp(qp);
		ibv_destroy_cq(cq); /* busy-cq */
	}
	ibv_dealloc_pd(pd); /* busy-pd */
}

static void flushes(void)
{
	struct ibv_cq *cq = new_cq();
	struct ibv_wc wc;
	for (int i = 0; i < 5; i++)
		ibv_poll_cq(cq, 1, &wc);
	flush(new_qp(cq), 1024);
	ibv_poll_cq(cq, 1, &wc);
}

/* A bad send gives an error, and then receives are flushed between refused calls. */
static void overflows(void)
{
	struct ibv_qp *qp = new_qp(new_cq());
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num,
				    .ah_attr = { .is_global = 1, .port_num = 1 } };
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND, .num_sge = 1, .sg_list = &(struct ibv_sge){ 8, 8, 0xbad } }, *bad;

	MUST(!ibv_query_gid(pd->context, 1, 0, &attr.ah_attr.grh.dgid));
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
			    IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
	MUST(!ibv_post_send(qp, &wr, &bad));
	usleep(1000);
	for (int i = 0; i < 2; i++) {
		flush(qp, 512);
		ibv_create_cq(pd->context, -1, NULL, NULL, 0);
	}
}

static void *failing_job(void *unused)
{
	volatile int job = 12;
	assert(!job);
	return unused;
}

static void worker(void)
{
	start(sleeper, NULL);
	start(failing_job, NULL);
}

static void watched(void)
{
	alarm(10);
	undrained();
}

static void *tick(void *unused)
{
	for (;;)
		sleep(60);
	return unused;
}

static void ticking(void)
{
	struct ibv_cq *cq = new_cq();
	start(tick, NULL);
	flush(new_qp(cq), 1);
	MUST(!ibv_req_notify_cq(cq, 0));
	take_event(1);
}

static void timing_out(void)
{
	struct ibv_cq *cq = new_cq();
	flush(new_qp(cq), 1);
	MUST(!ibv_req_notify_cq(cq, 0));
	while (!poll(&(struct pollfd){ channel->fd, POLLIN }, 1, 60 * 1000))
		continue;
}

static struct pollfd *armed_too_late(short events)
{
	static struct pollfd entry;
	struct ibv_cq *cq = new_cq();
	flush(new_qp(cq), 1);
	MUST(!ibv_req_notify_cq(cq, 0));
	entry = (struct pollfd){ channel->fd, events };
	return &entry;
}

static void longest_poll(void) { poll(armed_too_late(POLLIN), 1, INT_MAX); }
static void longest_ppoll(void) { ppoll(armed_too_late(POLLIN), 1, &(struct timespec){ LONG_MAX }, NULL); }
static void normal_data(void) { poll(armed_too_late(POLLRDNORM), 1, -1); }

static void never_blocking(void)
{
	struct ibv_cq *cq;
	void *context;
	MUST(!fcntl(armed_too_late(0)->fd, F_SETFL, O_NONBLOCK));
	while (ibv_get_cq_event(channel, &cq, &context))
		continue;
}

static void deserted(void)
{
	if (fork() == 0)
		exits();
	wait(NULL);
	pause();
}

int main(int argc, char **argv)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	MUST((pd = ibv_alloc_pd(context)) && (channel = ibv_create_comp_channel(context)));
	fixed = argc > 2;
#define CASE(name) if (!strcmp(argv[1], #name)) return name(), 0
	CASE(crash); CASE(jump); CASE(asserts); CASE(exits); CASE(spins); CASE(undrained);
	CASE(patient); CASE(unarmed); CASE(solicited); CASE(lazy); CASE(helped); CASE(idle);
	CASE(unacked_cq); CASE(acked_late); CASE(unacked_async); CASE(unacked_cm); CASE(leaks);
	CASE(flushes); CASE(overflows); CASE(worker); CASE(recurses); CASE(deserted);
	CASE(unacked_by_a_thread); CASE(handed_on); CASE(watched); CASE(ticking); CASE(timing_out);
	CASE(longest_poll); CASE(longest_ppoll); CASE(normal_data); CASE(never_blocking);
	return 9;
}
