/* Meets the adapter's limits, its strict rules and its removal. Usage: adapter CASE ADDRESS.
 * A case prints what it found, or fails. */
#include "common.h"
#include <pthread.h>
#include <sys/wait.h>

static const char *ip;
static struct end server, client;

static void connect_both(void)
{
	struct rdma_conn_param param = { .retry_count = 7, .rnr_retry_count = 7, .responder_resources = 2, .initiator_depth = 2 };
	start_listening(&server, ip);
	resolve(&client, ip);
	MUST(rdma_connect(client.id, &param) == 0);
	take_request(&server);
	MUST(rdma_accept(server.id, &param) == 0);
	await(client.channel, RDMA_CM_EVENT_ESTABLISHED);
	await(server.channel, RDMA_CM_EVENT_ESTABLISHED);
}

static struct ibv_pd *open_pd(void) { return ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL))); }

/* An RC QP that is connected to itself, and answers `depth` READs at once. */
static struct ibv_qp *looped(struct ibv_pd *pd, struct ibv_qp_init_attr init, int depth)
{
	init.qp_type = IBV_QPT_RC;
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	MUST(qp);
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = 15, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num, .ah_attr = { .is_global = 1, .port_num = 1 }, .min_rnr_timer = 1,
		.max_rd_atomic = 16, .max_dest_rd_atomic = depth, .timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
	};
	MUST(ibv_query_gid(pd->context, 1, 0, &attr.ah_attr.grh.dgid) == 0 && ibv_modify_qp(qp, &attr, 0x39) == 0);
	attr.qp_state = IBV_QPS_RTR;
	MUST(ibv_modify_qp(qp, &attr, 0x129181) == 0);
	attr.qp_state = IBV_QPS_RTS;
	MUST(ibv_modify_qp(qp, &attr, 0x12e01) == 0);
	return qp;
}

static struct ibv_qp *plain(struct ibv_pd *pd, struct ibv_cq *cq, int slots)
{
	return looped(pd, (struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .cap = { slots, 1, 1, 1 } }, 16);
}

static struct ibv_cq *new_cq(struct ibv_pd *pd) { return ibv_create_cq(pd->context, 64, NULL, NULL, 0); }

static int post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, int wr_id)
{
	struct ibv_send_wr wr = { .wr_id = wr_id, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED }, *bad;
	return ibv_post_send(qp, &wr, &bad);
}

static struct ibv_wc next(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	for (int found = 0; !found;)
		MUST((found = ibv_poll_cq(cq, 1, &wc)) >= 0);
	return wc;
}

static void send_slots(void)
{
	struct ibv_pd *pd = open_pd();
	struct ibv_qp *qp = plain(pd, new_cq(pd), 8);
	for (int i = 0; i < 8; i++)
		MUST(post(qp, IBV_WR_RDMA_WRITE, i) == 0);
	usleep(100000);
	int ninth = post(qp, IBV_WR_RDMA_WRITE, 8);
	next(qp->send_cq);
	printf("%d %d\n", ninth, post(qp, IBV_WR_RDMA_WRITE, 9));
}

/* Each receive is posted only once the last has been polled, which is right on any adapter. */
static void one_receive(void)
{
	struct ibv_pd *pd = open_pd();
	struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } });
	for (int shared = 0; shared < 2; shared++) {
		struct ibv_qp_init_attr init = { .send_cq = new_cq(pd), .recv_cq = new_cq(pd), .srq = shared ? srq : NULL, .cap = { 1, 1, 1, 1 } };
		struct ibv_qp *qp = looped(pd, init, 1);
		for (int i = 0; i < 3; i++) {
			struct ibv_recv_wr wr = { 0 }, *bad;
			MUST((shared ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)) == 0);
			MUST(post(qp, IBV_WR_SEND, i) == 0 && !next(qp->send_cq).status && !next(qp->recv_cq).status);
		}
	}
}

static void read_depth(void)
{
	static char page[64];
	struct ibv_pd *pd = open_pd();
	struct ibv_cq *cq = new_cq(pd);
	struct ibv_qp *qp = looped(pd, (struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .cap = { 4, 1, 1, 1 } }, 2);
	struct ibv_mr *mr = ibv_reg_mr(pd, page, sizeof(page), 7);
	struct ibv_sge sge = { (uintptr_t)page, 8, mr->lkey };
	struct ibv_send_wr wrs[3], *bad;
	for (int i = 0; i < 3; i++)
		wrs[i] = (struct ibv_send_wr){
			.next = i < 2 ? &wrs[i + 1] : NULL, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_READ,
			.send_flags = IBV_SEND_SIGNALED, .wr.rdma = { (uintptr_t)page + 8, mr->rkey },
		};
	MUST(ibv_post_send(qp, wrs, &bad) == 0);
	int failed = 0;
	for (int i = 0; i < 3; i++)
		failed |= next(cq).status != IBV_WC_SUCCESS;
	puts(failed ? "refused" : "answered");
}

/* Two QPs complete by turns, and one is destroyed. The other's slots must still be freed. */
static void cq_cleanup(void)
{
	struct ibv_pd *pd = open_pd();
	struct ibv_cq *cq = new_cq(pd);
	struct ibv_qp *qps[] = { plain(pd, cq, 2), plain(pd, cq, 2) };
	struct ibv_wc wc;
	for (int i = 0; i < 4; i++) {
		MUST(post(qps[i % 2], IBV_WR_RDMA_WRITE, i) == 0);
		usleep(1000);
	}
	MUST(ibv_destroy_qp(qps[0]) == 0);
	while (ibv_poll_cq(cq, 1, &wc) == 1)
		printf("%d", (int)wc.wr_id);
	MUST(post(qps[1], IBV_WR_RDMA_WRITE, 4) == 0 && post(qps[1], IBV_WR_RDMA_WRITE, 5) == 0);
	MUST(next(cq).wr_id == 4 && next(cq).wr_id == 5);
}

/* For an adapter.max_qp_wr of 5, whose ring holds 7. No receive is posted, so nothing completes. */
static void full_queue(void)
{
	struct ibv_pd *pd = open_pd();
	struct ibv_qp *qp = plain(pd, new_cq(pd), 5);
	int posted = 0;
	while (post(qp, IBV_WR_SEND, posted) == 0 && posted < 20)
		posted++;
	printf("%d\n", posted);
}

/* Adapters have room for this whatever was asked for, and rdma_xclient counts on it. */
static void small_inline(void)
{
	connect_both();
	receive_into(&server, 0);
	struct ibv_sge sge = { (uintptr_t)"fifteen letters", 16, 0 };
	struct ibv_send_wr wr = { .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE }, *bad;
	MUST(ibv_post_send(client.id->qp, &wr, &bad) == 0 && complete(&server).byte_len == 16);
}

static void many_queues(void)
{
	struct ibv_pd *pd = open_pd();
	struct ibv_cq *cq = new_cq(pd);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 127, 127, 1, 1 } };
	for (int i = 0; i < 400; i++) {
		struct ibv_qp *qp = ibv_create_qp(pd, &init);
		MUST(qp && (i % 4 || ibv_destroy_qp(qp) == 0));
	}
	MUST(post(plain(pd, cq, 1), IBV_WR_RDMA_WRITE, 7) == 0 && next(cq).wr_id == 7);
}

static void *carry_on(void *main_thread)
{
	pthread_join(*(pthread_t *)main_thread, NULL);
	usleep(10000);
	receive_into(&server, 0);
	strcpy(client.slots[0], "still here");
	send_from(&client, client.mr, client.slots[0]);
	complete(&server);
	puts(server.slots[0]);
	exit(0);
}

static void main_thread_exits(void)
{
	static pthread_t self, other;
	connect_both();
	self = pthread_self();
	pthread_create(&other, NULL, carry_on, &self);
	pthread_exit(NULL);
}

/* The server's process ends, and its QP lasts a little longer, as its child has the device open. */
static void write_to_the_dead(void)
{
	struct ibv_send_wr wr = { .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED }, *bad;
	int ends[2];
	MUST(pipe(ends) == 0);
	if (fork() == 0) {
		start_listening(&server, ip);
		take_request(&server);
		struct ibv_mr *mr = ibv_reg_mr(server.id->pd, server.slots, SLOT, 3);
		MUST(rdma_accept(server.id, retries(7)) == 0 && write(ends[1], mr, sizeof(*mr)) > 0);
		await(server.channel, RDMA_CM_EVENT_ESTABLISHED);
		if (fork() == 0)
			usleep(500000);
		_exit(0);
	}
	struct ibv_mr theirs;
	usleep(100000);
	resolve(&client, ip);
	MUST(rdma_connect(client.id, retries(7)) == 0);
	await(client.channel, RDMA_CM_EVENT_ESTABLISHED);
	MUST(read(ends[0], &theirs, sizeof(theirs)) > 0 && wait(NULL) > 0);
	wr.sg_list = &(struct ibv_sge){ (uintptr_t)client.slots, SLOT, client.mr->lkey };
	wr.wr.rdma.remote_addr = (uintptr_t)theirs.addr, wr.wr.rdma.rkey = theirs.rkey;
	MUST(ibv_post_send(client.id->qp, &wr, &bad) == 0);
	complete(&client);
	await(client.channel, RDMA_CM_EVENT_DISCONNECTED);
}

static struct rdma_cm_id *listener(struct rdma_event_channel *channel, struct sockaddr *at, int afonly)
{
	struct rdma_cm_id *id;
	MUST(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
	MUST(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &afonly, sizeof(afonly)) == 0);
	return rdma_bind_addr(id, at) || rdma_listen(id, 1) ? NULL : id;
}

static void both_families(void)
{
	struct sockaddr_in6 any = { .sin6_family = AF_INET6, .sin6_port = htons(PORT) };
	struct rdma_cm_id *six = listener(rdma_create_event_channel(), (struct sockaddr *)&any, 1);
	MUST(six && rdma_get_src_port(six) == htons(PORT));
	connect_both();
	MUST(!listener(six->channel, (struct sockaddr *)&any, 0) && errno == EADDRINUSE);
}

static void by_gid(void)
{
	struct sockaddr_storage any = { .ss_family = 27 };
	MUST(!listener(rdma_create_event_channel(), (struct sockaddr *)&any, 0) && errno == EAFNOSUPPORT);
}

/* For a change of address, and then the removal of the device. */
static void removal(void)
{
	struct rdma_cm_id *anywhere = listener(rdma_create_event_channel(), address("0.0.0.0", PORT + 1), 0);
	struct ibv_async_event event;
	struct ibv_wc wc;
	struct ibv_cq *cq;
	void *unused;
	int devices;
	connect_both();
	struct ibv_context *context = server.id->verbs;
	struct ibv_comp_channel *idle = ibv_create_comp_channel(context), *unread = ibv_create_comp_channel(context);
	struct ibv_cq *armed = ibv_create_cq(context, 4, NULL, unread, 0);
	struct ibv_qp_init_attr init = { .send_cq = armed, .recv_cq = armed, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	struct ibv_qp *qp = ibv_create_qp(server.id->pd, &init);
	struct ibv_recv_wr wr = { 0 }, *bad;
	MUST(ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT, .port_num = 1 }, 0x39) == 0);
	MUST(ibv_post_recv(qp, &wr, &bad) == 0 && ibv_req_notify_cq(armed, 0) == 0);
	receive_into(&client, 0);

	MUST(ibv_get_cq_event(idle, &cq, &unused) == -1);
	await(client.channel, RDMA_CM_EVENT_ADDR_CHANGE);
	await(client.channel, RDMA_CM_EVENT_DEVICE_REMOVAL);
	MUST(poll(&(struct pollfd){ anywhere->channel->fd, POLLIN }, 1, 0) == 0 && rdma_destroy_id(anywhere) == 0);
	MUST(ibv_get_async_event(context, &event) == 0 && event.event_type == IBV_EVENT_DEVICE_FATAL);
	while (ibv_get_async_event(context, &event) == 0)
		ibv_ack_async_event(&event);
	MUST(ibv_poll_cq(client.cq, 1, &wc) == 1 && wc.status == IBV_WC_WR_FLUSH_ERR);
	MUST(!ibv_alloc_pd(context) && errno == EIO && post(client.id->qp, IBV_WR_SEND, 0) == EIO);
	MUST(ibv_destroy_qp(qp) == 0 && ibv_destroy_cq(armed) == 0 && ibv_dereg_mr(client.mr) == 0);
	MUST(ibv_get_device_list(&devices) && devices == 0);
	MUST(open("/dev/infiniband/uverbs0", O_RDWR) == -1 && errno == ENOENT);
}

/* The QP goes while its connection is still being made, from either end. */
static void early_destroy(void)
{
	start_listening(&server, ip);
	for (int passive = 0; passive < 2; passive++) {
		struct end request = server;
		resolve(&client, ip);
		MUST(rdma_connect(client.id, retries(7)) == 0);
		if (!passive)
			rdma_destroy_qp(client.id);
		usleep(50000);
		if (poll(&(struct pollfd){ server.channel->fd, POLLIN }, 1, 0) == 0)
			continue;
		take_request(&request);
		MUST(rdma_migrate_id(request.id, rdma_create_event_channel()) == 0);
		rdma_accept(request.id, retries(7));
		post(request.id->qp, IBV_WR_SEND, 0);
		if (passive)
			rdma_destroy_qp(request.id);
		usleep(50000);
		if (passive)
			post(client.id->qp, IBV_WR_SEND, 0);
		usleep(50000);
		rdma_disconnect(request.id);
		rdma_disconnect(client.id);
	}
}

static void bad_handles(void)
{
	struct ibv_pd *pd = open_pd();
	struct ibv_cq *cq = new_cq(pd);
	pd->handle = cq->handle;
	cq->handle += 100;
	printf("%d %d", ibv_destroy_cq(cq), ibv_dealloc_pd(pd));
}

/* An atomic with too large a buffer fails the QP, which is then drained by one more receive. */
static void drain(void)
{
	static uint64_t words[2];
	struct ibv_pd *pd = open_pd();
	struct ibv_cq *cq = new_cq(pd);
	struct ibv_qp *qp = plain(pd, cq, 1);
	struct ibv_mr *mr = ibv_reg_mr(pd, words, sizeof(words), 15);
	struct ibv_send_wr *bad, add = {
		.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .num_sge = 1,
		.sg_list = &(struct ibv_sge){ (uintptr_t)words, 9, mr->lkey },
		.wr.atomic = { .remote_addr = (uintptr_t)words, .rkey = mr->rkey },
	};
	struct ibv_recv_wr *bad_receive, last = { .wr_id = 7 };
	MUST(ibv_post_send(qp, &add, &bad) == 0);
	printf("%d ", next(cq).status);
	usleep(20000);
	MUST(ibv_post_recv(qp, &last, &bad_receive) == 0);
	struct ibv_wc wc = next(cq);
	printf("%d %d", (int)wc.wr_id, wc.status);
}

int main(int argc, char **argv)
{
#define CASE(name) if (strcmp(argv[1], #name) == 0) return name(), 0
	MUST(argc == 3);
	ip = argv[2];
	CASE(send_slots); CASE(one_receive); CASE(read_depth); CASE(cq_cleanup); CASE(full_queue);
	CASE(small_inline); CASE(many_queues); CASE(main_thread_exits); CASE(both_families);
	CASE(by_gid); CASE(removal); CASE(early_destroy); CASE(write_to_the_dead);
	CASE(bad_handles); CASE(drain);
	return 2;
}
